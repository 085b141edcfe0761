"""Cells that differ only in their seed become one, with a round for each seed.

Every table and figure then shows their mean and its interval, and pairs two systems seed by seed.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, cast

from sglang_repro.analysis.statistics.pairing import OWN_SETTINGS
from sglang_repro.results.averages import averaged
from sglang_repro.results.cells import Cell, flattened, grouped, tokens_of
from sglang_repro.results.record import Result

# `seed` itself, and the settings that follow it or stand in for it.
SEEDS = ("seed", "system.seed", "workload.seed", "system.sampling_seed")
NOT_RUN: dict[str, Any] = {"metrics": {"programs_per_s": None}, "counts": {}}


def over_seeds(cells: Sequence[Cell]) -> list[Cell]:
    """A seed has one round's number for all systems, even if some lack it, so that they stay paired."""
    loads = grouped(cells, lambda cell: cell.settings_but(*SEEDS, *OWN_SETTINGS))
    pooled = []
    for group in grouped(cells, lambda cell: cell.settings_but(*SEEDS, "out", "resume")).values():
        load = sorted(loads[group[0].settings_but(*SEEDS, *OWN_SETTINGS)], key=_seeds_of)
        has_seeds = len(group) > 1 or len({cell.settings_but(*OWN_SETTINGS) for cell in load}) > 1
        if has_seeds and len(set(map(_seeds_of, group))) == len(group):
            measured = {_seeds_of(cell): cell for cell in group if cell.is_measured}
            rounds = [measured.get(seeds) for seeds in dict.fromkeys(map(_seeds_of, load))]
            group = [*([_pooled(rounds)] if measured else []), *(one for one in group if not one.is_measured)]
            seed = ",".join(dict.fromkeys(str(cell.config["seed"]) for cell in load))
            group = [
                replace(one, result={**one.result, "config": one.config | {"seed": seed}}) for one in group
            ]
        pooled += group
    return pooled


def seed_note(cell: Cell) -> str | None:
    if cell.seed_matters:
        return f"mean of {cell.seeds} seeds, with 95% intervals"
    return f"the SEED CHANGED NOTHING in {cell.seeds} runs" if cell.seeds > 1 else None


def _seeds_of(cell: Cell) -> str:
    """Those that a system lacks follow `seed`."""
    settings = dict(flattened(cell.config))
    return str([settings["seed"] if settings.get(name) is None else settings[name] for name in SEEDS])


def _pooled(by_round: list[Cell | None]) -> Cell:
    """A seed that was cut short in its first repeat would skew the mean."""
    ran = [cell for cell in by_round if cell]
    cells = [cell for cell in ran if any(one["complete"] for one in cell.result["repeats"])] or ran
    figures = {cell.path: {"metrics": cell.metrics, "counts": cell.result["counts"]} for cell in cells}
    rounds = [cell and figures.get(cell.path) for cell in by_round]
    result: dict[str, Any] = {**cells[0].result, **averaged(list(figures.values()), fmean)}
    result["repeats"] = [{**(one or NOT_RUN), "complete": bool(one)} for one in rounds]
    result["status"] = "ok" if all(cell.result["status"] == "ok" for cell in ran) else "partial"
    if len(set(sweeps := [cell.result.get("sweep") for cell in cells])) > 1:  # It was resumed.
        result["sweep"] = str(sweeps)
    drawn = list(map(_what_a_seed_moves, cells))
    return Cell(cells[0].path, cast(Result, result), len(cells), drawn.count(drawn[0]) < len(drawn))


def _what_a_seed_moves(cell: Cell) -> object:
    """Real times differ anyway, so there it goes by the work, and by the settings that draw on the seed."""
    work = cell.result["workload"]["fingerprint"], tokens_of(cell.result), cell.answers()
    if cell.is_simulated:  # A virtual clock's last digits depend on what ran before.
        return work, [f"{cell.figure(name) or 0:.6g}" for name in ("latency_s.mean", "ttft_s.mean")]
    config, system = cell.config, cell.config["system"]
    draws = system.get("schedule") == "random" or system.get("router") == "power_of_two"
    return work, (draws or config["mode"] in ("arrivals", "search")) and _seeds_of(cell)
