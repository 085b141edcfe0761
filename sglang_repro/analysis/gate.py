"""Whether a new run is worse than an old one. Timings count only if they ran in alternating rounds."""

import json
import statistics
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from sglang_repro.analysis.comparison import of_workload, system_name
from sglang_repro.analysis.ratio import Ratio
from sglang_repro.results.cells import Cell

# Outside lockstep, threads race for a step, which moves a few tokens from one count to the other.
MOST_EXTRA_WORK, MOST_LOST_HITS = 0.005, 0.002
# One round is noisier than a median. It also gets this many times the spread of the old rounds, and where
# the answers may differ, so that the work does too, this many times the slack.
SPREADS, SAMPLED_SLACK = 3, 10
FAULTS = {"failed": "failed programs", "retried_calls": "retried calls", "lost_replicas": "lost replicas"}
# The chance of a false alarm, shared among the cells of one comparison.
ALPHA, LEAST_ROUNDS = 0.01, 3

Side = Sequence[Cell]
"""One measurement: a cell, or a cell for each of its rounds."""
Row = tuple[str, str, str, str]
"""A check without its cell."""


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
        for cell in new:
            _require_alike(old[0], cell)
        took_turns = alternated or (old[0].result.get("sweep") or 0) == new[0].result.get("sweep")
        timing = _timing(old, new, took_turns, least_slowdown, ALPHA / len(pairs))
        found = [*_faults(old, new), *_work_and_answers(old, new), timing]
        checks += [Check(name, *check) for check in found]
    return checks


def _by_name(cells: list[Cell]) -> dict[tuple[str, ...], list[Cell]]:
    named: dict[tuple[str, ...], list[Cell]] = {}
    # A round that could not be measured lacks the inputs that name it. Another round of its cell has them.
    measured = {_settings(cell): cell for cell in cells if cell.is_measured}
    twins = [cell if cell.is_measured else measured.get(_settings(cell), cell) for cell in cells]
    for original, cell in zip(cells, twins, strict=True):
        alike = of_workload(cell, twins)
        varied = [
            key for key in _inputs(cell) if any(_inputs(one)[key] != _inputs(cell)[key] for one in alike)
        ]
        name = cell.workload, system_name(cell, alike), json.dumps([_inputs(cell)[key] for key in varied])
        named.setdefault(name, []).append(original)
    return named


def _settings(cell: Cell) -> str:
    return json.dumps(cell.config | {"out": None}, sort_keys=True)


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
    if new.result["status"] != "ok" and not any(new.tally("failed") + new.tally("lost_replicas")):
        raise ValueError(f"{new.path} was cut short")


def _verdict(is_worse: bool) -> str:
    return "WORSE" if is_worse else "ok"


def _faults(old: Side, new: Side) -> Iterator[Row]:
    """The worst rounds are held against each other, then the next worst, and so on."""
    for count, measure in FAULTS.items():
        before, after = (sorted(n for cell in side for n in cell.tally(count))[::-1] for side in (old, new))
        if before and after:
            ranks = zip_longest(before[: len(after)], after, fillvalue=before[-1])
            was, now = next((pair for pair in ranks if pair[1] > pair[0]), (before[0], after[0]))
            yield measure, str(was), str(now), _verdict(now > was)
        elif any(after):
            yield measure, "n/a", str(after[0]), "not judged: the old run does not report it"


def _work_and_answers(old: Side, new: Side) -> Iterator[Row]:
    in_lockstep = all(cell.config["system"].get("lockstep") for cell in (*old, *new))
    workload = new[0].result["workload"]
    may_differ = workload["is_sampled"] or (workload.get("is_nearly_greedy") and not in_lockstep)
    for name in ["computed_tokens", *["forward_passes"] * in_lockstep, "hit_rate"]:
        yield from _work(name, old, new, may_differ=bool(may_differ))
    if not may_differ:
        yield from _answers(old, new)


def _work(name: str, old: Side, new: Side, *, may_differ: bool) -> Iterator[Row]:
    """First the medians, and then each new round against the worst old one."""
    medians = [[one for cell in side if (one := cell.figure(name)) is not None] for side in (old, new)]
    if not all(medians):
        return
    was, now = map(statistics.median, medians)
    sign, form = (-1, ".2%") if name == "hit_rate" else (1, ",.0f")  # Signed, a higher figure is worse.
    slack = {"hit_rate": MOST_LOST_HITS, "computed_tokens": MOST_EXTRA_WORK * was}.get(name, 0)
    before, after = ([sign * one for cell in side for one in _rounds(cell, name)] for side in (old, new))
    first = later = before
    if old[0].result["system"].get("cache") == "warm" and before:
        # A server that is never flushed may be cold in its first round. That counts only against a cold one.
        later = before[1:] or before
        first = before[:1] if before[0] > max(later) + slack else []
    # Where the answers are random so is the work, and even its median moves.
    verdict = _verdict(sign * (now - was) > slack + may_differ * _noise(later))
    slack *= SAMPLED_SLACK if may_differ else 1
    for number, figure in enumerate(after if verdict == "ok" else (), 1):
        alike = first if number == 1 else later
        if alike and figure - max(alike) > slack + _noise(alike):
            was, now, verdict = abs(max(alike)), abs(figure), f"WORSE in round {number}"
            break
    yield name.replace("_", " "), format(was, form), format(now, form), verdict


def _noise(rounds: list[float]) -> float:
    return SPREADS * (max(rounds, default=0) - min(rounds, default=0))


def _rounds(cell: Cell, name: str) -> list[float]:
    repeats = [one for one in cell.result["repeats"] if one["complete"]]
    figures: list[Any] = [{**one["metrics"], **one["counts"]}.get(name) for one in repeats]
    return [figure for figure in figures if figure is not None]


def _answers(old: Side, new: Side) -> Iterator[Row]:
    """Only an answer that every old round gave can be said to have changed."""
    before, after = (
        [cell.answers(n) for cell in side for n in range(len(cell.result["repeats"]))] for side in (old, new)
    )

    def given_in_all(answers: dict[Any, Any], rounds: list[dict[Any, Any]]) -> dict[Any, Any]:
        return {call: one for call, one in answers.items() if all((call, one) in r.items() for r in rounds)}

    if before[0]:
        steady = given_in_all(before[0], before)
        kept, varying = len(given_in_all(steady, after)), len(before[0]) - len(steady)
        note = f"; {varying} not judged, since the old rounds differ" * bool(varying)
        yield "answers kept", str(len(steady)), str(kept), _verdict(kept < len(steady)) + note


def _timing(old: Side, new: Side, took_turns: bool, least: float, alpha: float) -> Row:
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
