"""Whether a new run is worse than an old one. Timings count only if they ran in alternating rounds."""

import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sglang_repro.analysis.comparison import of_workload, system_name
from sglang_repro.analysis.ratio import Ratio
from sglang_repro.results.cells import Cell

# Outside lockstep, threads race for a step, which moves a few tokens from one count to the other.
MOST_EXTRA_WORK, MOST_LOST_HITS = 0.005, 0.002
# The chance of a false alarm, shared among the cells of one comparison.
ALPHA, LEAST_ROUNDS = 0.01, 3

Side = Sequence[Cell]
"""One measurement: a cell, or a cell for each of its rounds."""


class Check(NamedTuple):
    cell: str
    measure: str
    old: str
    new: str
    verdict: str

    @property
    def is_regression(self) -> bool:
        return self.verdict.startswith("WORSE")


def paired(old: list[Cell], new: list[Cell]) -> list[tuple[Side, Side]]:
    """Two lone results go together whatever their names. Others go by workload and system."""
    if len(old) == len(new) == 1:
        return [(old, new)]
    olds, news = _by_name(old), _by_name(new)
    if missing := [name for name, side in olds.items() if name not in news and side[0].is_measured]:
        raise ValueError(f"the new run has no result for {missing[0][0]} on {missing[0][1]}")
    return [(side, news[name]) for name, side in olds.items() if side[0].is_measured]


def judge(
    pairs: Sequence[tuple[Side, Side]], least_slowdown: float, *, alternated: bool = False
) -> list[Check]:
    """Raises ValueError if the runs cannot be compared."""
    if not pairs or not all(cell.is_measured for old, _ in pairs for cell in old):
        raise ValueError("there is nothing to compare: the old run has no measured result")
    checks = []
    for old, new in pairs:
        name = f"{old[0].workload} on {system_name(old[0], [side[0] for side, _ in pairs])}"
        if broken := [cell for cell in new if not cell.is_measured]:
            checks.append(Check(name, "status", "ok", broken[0].result["status"], "WORSE"))
            continue
        _require_alike(old[0], new[0])
        took_turns = alternated or (old[0].result.get("sweep") or 0) == new[0].result.get("sweep")
        found = [*_counts(old[0], new[0]), _timing(old, new, took_turns, least_slowdown, ALPHA / len(pairs))]
        checks += [Check(name, *check) for check in found]
    return checks


def _by_name(cells: list[Cell]) -> dict[tuple[str, ...], list[Cell]]:
    named: dict[tuple[str, ...], list[Cell]] = {}
    for cell in cells:
        alike = of_workload(cell, cells)
        varied = [
            key for key in _inputs(cell) if any(_inputs(one)[key] != _inputs(cell)[key] for one in alike)
        ]
        name = cell.workload, system_name(cell, alike), json.dumps([_inputs(cell)[key] for key in varied])
        named.setdefault(name, []).append(cell)
    return named


def _inputs(cell: Cell) -> dict[str, Any]:
    workload, model = cell.result["workload"], cell.result.get("model", {})
    return {
        "workload": cell.workload,
        "data": [workload.get("fingerprint"), workload.get("data_source")],
        "model": [model.get("path"), model.get("revision"), model.get("random_weights")],
        "load": [cell.config[key] for key in ("mode", "rate", "concurrency")],
        "simulation": cell.is_simulated,
    }


def _require_alike(old: Cell, new: Cell) -> None:
    for name, value in _inputs(old).items():
        if _inputs(new)[name] != value:
            raise ValueError(f"{old.path} and {new.path} differ in their {name}, so they cannot be compared")
    if new.result["status"] != "ok" and not _failed(new):
        raise ValueError(f"{new.path} was cut short")


def _failed(cell: Cell) -> int:
    return max(repeat["counts"]["failed"] for repeat in cell.result["repeats"])


def _counts(old: Cell, new: Cell) -> Iterator[tuple[str, str, str, str]]:
    def verdict(is_worse: bool) -> str:
        return "WORSE" if is_worse else "ok"

    yield "failed programs", str(_failed(old)), str(_failed(new)), verdict(_failed(new) > _failed(old))
    in_lockstep = all(cell.config["system"].get("lockstep") for cell in (old, new))
    for name, slack in [("computed_tokens", MOST_EXTRA_WORK), *[("forward_passes", 0)] * in_lockstep]:
        before, after = old.figure(name), new.figure(name)
        if before is not None and after is not None:
            yield name.replace("_", " "), f"{before:,}", f"{after:,}", verdict(after > before * (1 + slack))
    before, after = old.metrics["hit_rate"], new.metrics["hit_rate"]
    if before is not None and after is not None:
        yield "hit rate", f"{before:.2%}", f"{after:.2%}", verdict(after < before - MOST_LOST_HITS)
    workload = new.result["workload"]
    may_differ = workload["is_sampled"] or (workload.get("is_nearly_greedy") and not in_lockstep)
    if (answers := old.answers()) and not may_differ:
        now = new.answers()
        same = sum(call in now and now[call] == answer for call, answer in answers.items())
        yield "answers kept", str(len(answers)), str(same), verdict(same < len(answers))


def _timing(old: Side, new: Side, took_turns: bool, least: float, alpha: float) -> tuple[str, str, str, str]:
    before, after = ([speed for cell in side for speed in cell.speeds] for side in (old, new))
    ratio = Ratio(before, after)
    if old[0].is_simulated:
        verdict = "not judged: simulated"
    elif not took_turns:
        verdict = "not judged: the two did not run in alternating rounds"
    elif ratio.rounds < LEAST_ROUNDS:
        verdict = f"not judged: it takes {LEAST_ROUNDS} rounds"
    else:
        word = "WORSE" if ratio.p_value < alpha and ratio.factor - 1 >= least else "ok"
        verdict = f"{word}: time {ratio.factor - 1:+.1%}, p = {ratio.p_value:.2g}"
    return "speed", f"{statistics.median(before):.3g}/s", f"{statistics.median(after):.3g}/s", verdict
