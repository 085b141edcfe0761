"""Cells that differ only in their seed become one, with a round for each seed.

Every table and figure then shows their mean and its interval, and pairs two systems seed by seed.
"""

from collections.abc import Sequence
from copy import deepcopy
from statistics import fmean
from typing import Any, cast

from sglang_repro.results.averages import averaged
from sglang_repro.results.cells import Cell, flattened, grouped, tokens_of
from sglang_repro.results.record import Result

# `seed` itself, and the settings that follow it or stand in for it.
SEEDS = ("seed", "system.seed", "workload.seed", "system.sampling_seed")


def over_seeds(cells: Sequence[Cell]) -> list[Cell]:
    def unseeded(cell: Cell) -> object:
        return (cell.settings_but(*SEEDS, "out"), cell.result.get("sweep")) if cell.is_measured else cell.path

    pooled = []
    for group in grouped(cells, unseeded).values():
        seeds = set(map(_seeds_of, group))
        pooled += [_pooled(sorted(group, key=_seeds_of))] if len(seeds) == len(group) > 1 else group
    return pooled


def seed_note(cell: Cell) -> str | None:
    if cell.seed_matters:
        return f"mean of {cell.seeds} seeds, with 95% intervals"
    return f"the SEED CHANGED NOTHING in {cell.seeds} runs" if cell.seeds > 1 else None


def _seeds_of(cell: Cell) -> str:
    settings = dict(flattened(cell.config))
    return str([settings.get(name) for name in SEEDS])


def _pooled(cells: list[Cell]) -> Cell:
    rounds = [{"metrics": cell.metrics, "counts": cell.result["counts"]} for cell in cells]
    result: dict[str, Any] = {
        **cells[0].result,
        **averaged(rounds, fmean),
        "config": deepcopy(cells[0].config),
    }
    result["repeats"] = [{**one, "complete": True} for one in rounds]
    result["status"] = "ok" if all(cell.result["status"] == "ok" for cell in cells) else "partial"
    result["config"]["seed"] = ",".join(dict.fromkeys(str(cell.config["seed"]) for cell in cells))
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
