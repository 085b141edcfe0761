"""Whether a new run is worse than an old one: which results go together, and whether they can be compared."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sglang_repro.analysis.gate.counts import Row, Side, count_checks
from sglang_repro.analysis.gate.times import TIMES, time_checks
from sglang_repro.analysis.statistics.labels import name_by_settings, of_workload, system_name, workload_name
from sglang_repro.results.cells import LIMITED, Cell

# Outside lockstep, threads race for a step, which moves a few tokens from one count to the other.
TOLERANCES: Mapping[str, float] = {
    **dict.fromkeys(("failed", "retries", "lost_replicas", "forward_passes", "answers"), 0),
    "computed_tokens": 0.005,
    "hit_rate": 0.002,
    **dict.fromkeys(TIMES, 0.2),
    "speed": 0.1,
}
# The chance of a false alarm from the timings, shared among the cells of one comparison.
ALPHA = 0.01


class Check(NamedTuple):
    cell: str
    row: Row

    @property
    def columns(self) -> dict[str, str]:
        measure, old, new, outcome, remark = self.row
        return {"Cell": self.cell, "Measure": measure, "Old": old, "New": new, "Verdict": outcome + remark}


def paired(old: list[Cell], new: list[Cell]) -> list[tuple[Side, Side]]:
    """Two lone results go together whatever their names. Others go by workload and system."""
    if len(old) == len(new) == 1:
        return [(old, new)]
    # What could not be measured lacks the inputs that name it. Another round, or the other side, has them.
    olds, news = _by_name(old, new), _by_name(new, old)
    if missing := [name for name, side in olds.items() if name not in news and side[0].is_measured]:
        raise ValueError(f"the new run has no result for {missing[0][0]} on {missing[0][1]}")
    pairs: list[tuple[Side, Side]] = [(one, news[name]) for name, one in olds.items() if one[0].is_measured]
    return pairs or [(old, new)]  # Of which `judge` says why it has no result.


def judge(
    pairs: Sequence[tuple[Side, Side]], tolerances: Mapping[str, float], *, alternated: bool = False
) -> list[Check]:
    """Makes the checks that have a tolerance. Raises ValueError if the runs cannot be compared."""
    if unmeasured := [cell for old, _ in pairs for cell in old if not cell.is_measured]:
        raise ValueError(f"there is nothing to compare: the old run has no measured result{_why(unmeasured)}")
    checks, olds = [], [side[0] for side, _ in pairs]
    for old, new in pairs:
        name = f"{workload_name(old[0], olds)} on {system_name(old[0], olds)}"
        if broken := [cell for cell in new if not cell.is_measured]:
            checks.append(Check(name, Row("status", "ok", broken[0].result["status"], "WORSE", _why(broken))))
            continue
        for cell in new:
            _require_alike(old[0], cell)
        took_turns = alternated or (old[0].result.get("sweep") or 0) == new[0].result.get("sweep")
        times = time_checks(old, new, tolerances, took_turns, ALPHA / len(pairs))
        checks += [Check(name, row) for row in (*count_checks(old, new, tolerances), *times)]
    if not checks:
        raise ValueError("there is nothing to compare: none of the chosen checks applies to these runs")
    if all(check.row.outcome == "not judged" for check in checks):
        raise ValueError(f"no check could be judged; {checks[0].row.measure} was not{checks[0].row.remark}")
    return checks


def _why(unmeasured: list[Cell]) -> str:
    return f": {unmeasured[0].reason!s:.200}"


def _by_name(cells: list[Cell], other_side: list[Cell]) -> dict[tuple[str, ...], list[Cell]]:
    named: dict[tuple[str, ...], list[Cell]] = {}
    measured = {_settings(cell): cell for cell in [*other_side, *cells] if cell.is_measured}
    twins = [cell if cell.is_measured else measured.get(_settings(cell), cell) for cell in cells]
    for original, cell in zip(cells, twins, strict=True):
        alike = of_workload(cell, twins)
        inputs = [_inputs(one) for one in alike if one.is_measured]
        varied = [own for key, own in _inputs(cell).items() if any(one[key] != own for one in inputs)]
        name = cell.workload, name_by_settings(cell, alike), json.dumps(varied)
        named.setdefault(name, []).append(original)
    return named


def _settings(cell: Cell) -> str:
    return json.dumps(cell.config | {"out": None, "resume": None}, sort_keys=True)


def _inputs(cell: Cell) -> dict[str, Any]:
    workload, model = cell.result["workload"], cell.result.get("model", {})
    target = {"share": 0.9, "metric": "latency_s.p95"} | (cell.config.get("target") or {})
    load = {"shuffle": False, "burstiness": 1, "batches": False} | cell.config
    # Two servers may each have a name of their own for one model.
    path = cell.config["system"].get("served_model") if cell.system == "openai" else model.get("path")
    return {
        "workload": cell.workload,
        "data": [workload.get("fingerprint"), workload.get("data_source")],
        "model": [path, model.get("revision"), model.get("random_weights")],
        "load": [load[key] for key in ("mode", "rate", "concurrency", "shuffle", "burstiness", "batches")],
        "seed": load["seed"] if load["mode"] in ("arrivals", "search") or load["shuffle"] else None,
        "target": [target.get(key) for key in (*LIMITED, "share", "metric")],
        "simulation": cell.is_simulated,
    }


def _require_alike(old: Cell, new: Cell) -> None:
    for name, value in _inputs(old).items():
        if _inputs(new)[name] != value:
            raise ValueError(f"{old.path} and {new.path} differ in their {name}, so they cannot be compared")
    if new.result["status"] != "ok" and not any(new.tally("failed") + new.tally("lost_replicas")):
        raise ValueError(f"{new.path} was cut short")
