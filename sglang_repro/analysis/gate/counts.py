"""The gate's checks of faults, work and answers. A busy machine does not move these."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from sglang_repro.results.cells import Cell, figures_of

# One round is noisier than a median. It also gets this many times the spread of the old rounds, and where
# the answers may differ, so that the work does too, this many times the slack.
SPREADS, SAMPLED_SLACK = 3, 10
UNREPORTED = ": the new run does not report it"
FAULTS = {
    "failed": ("failed", "failed programs"),
    "retries": ("retried_calls", "retried calls"),
    "lost_replicas": ("lost_replicas", "lost replicas"),
}

Side = Sequence[Cell]
"""One measurement: a cell, or a cell for each of its rounds."""


class Row(NamedTuple):
    measure: str
    old: str
    new: str
    outcome: Literal["ok", "WORSE", "not judged"]
    remark: str = ""
    """What follows the outcome, with its punctuation."""


def count_checks(old: Side, new: Side, tolerances: Mapping[str, float]) -> Iterator[Row]:
    for check in FAULTS:
        if check in tolerances:
            yield from _faults(*FAULTS[check], old, new, tolerances[check])
    if old[0].has_steps or new[0].has_steps:  # A looped workload does as much work as there is time for.
        return
    in_lockstep = all(cell.config["system"].get("lockstep") for cell in (*old, *new))
    workload = new[0].result["workload"]
    # A near-tie falls the same way in the same batches, or where no batch changes a bit.
    rounds_alike = in_lockstep or all(cell.result["system"].get("same_bits") for cell in (*old, *new))
    may_differ = bool(workload["is_sampled"] or (workload.get("is_nearly_greedy") and not rounds_alike))
    has_computed = all(_rounds(side, "computed_tokens") for side in (old, new))
    work = {"computed_tokens": "computed_tokens" if has_computed else "uncached_tokens"}
    for check, name in (work | {"forward_passes": "forward_passes"} if in_lockstep else work).items():
        if check in tolerances and (row := _work(name, old, new, tolerances[check], may_differ)):
            yield row
    if "hit_rate" in tolerances and (row := _work("hit_rate", old, new, tolerances["hit_rate"], may_differ)):
        yield _of_lost_hits(old, new, row, may_differ) if row.outcome == "WORSE" else row
    if "answers" in tolerances and not may_differ and not new[0].is_simulated:  # Those are made up.
        yield from _answers(old, new, tolerances["answers"])


def _of_lost_hits(old: Side, new: Side, row: Row, may_differ: bool) -> Row:
    """Adds the cause to a fall in the hit rate. It passes if the prompts only became shorter."""

    def change(name: str) -> tuple[float, float]:
        was, now = (statistics.median(_rounds(side, name) or [0]) for side in (old, new))
        return was, now

    if _is_unreported(new, "hit_rate"):
        return row
    prompts, attainable, evicted = map(change, ("prompt_tokens", "optimal_hit_rate", "evicted_tokens"))
    uncached = _work("uncached_tokens", old, new, 0, may_differ)
    if any(count for cell in new for count in cell.tally("failed")):
        return row._replace(remark=f"{row.remark}: failed programs are left out of it")
    if prompts[1] < prompts[0] and uncached and uncached.outcome == "ok":
        return row._replace(outcome="ok", remark=": the prompts are shorter, and no more of them is computed")
    before, after = (side[0].result for side in (old, new))
    known = {cause["kind"] for cause in before.get("causes", ())}
    was, now = (one["config"]["system"] | one["system"] for one in (before, after))
    changed = [
        f"{name} went from {was.get(name)} to {now.get(name)}"
        for name in ("cache", "kv_tokens", "eviction", "schedule", "router")
        if was.get(name) != now.get(name)
    ]
    if all(attainable) and attainable[1] < attainable[0]:
        found = (one for one in after.get("causes", ()) if one["kind"] not in known)
        places = [f"{one['kind'].replace('_', ' ')} at token {one['position']}" for one in found]
        cause = f"the prompts share less ({', '.join(places) or 'explain can say why'})"
    elif changed:
        cause = ", ".join(changed)
    elif evicted[1] > evicted[0]:
        cause = "more is evicted ({:,.0f} tokens, now {:,.0f})".format(*evicted)
    elif prompts[0] != prompts[1]:
        cause = "the prompts changed ({:,.0f} tokens, now {:,.0f})".format(*prompts)
    else:
        cause = "the prompts are as long as before, so look at the system's cache, order or routing"
    return row._replace(remark=f"{row.remark}: {cause}")


def outcome(is_worse: bool) -> Literal["ok", "WORSE"]:
    return "WORSE" if is_worse else "ok"


def _faults(count: str, measure: str, old: Side, new: Side, tolerance: float) -> Iterator[Row]:
    """The worst rounds are held against each other, then the next worst, and so on."""
    before, after = (sorted(n for cell in side for n in cell.tally(count))[::-1] for side in (old, new))
    if before and after:
        ranks = zip_longest(before[: len(after)], after, fillvalue=before[-1])
        was, now = next((pair for pair in ranks if pair[1] > pair[0] + tolerance), (before[0], after[0]))
        yield Row(measure, str(was), str(now), outcome(now > was + tolerance))
    elif any(after):
        yield Row(measure, "n/a", str(after[0]), "not judged", ": the old run does not report it")


def _work(name: str, old: Side, new: Side, tolerance: float, may_differ: bool) -> Row | None:
    """First the medians, and then each new round against the worst old one."""
    figures = [_rounds(side, name) for side in (old, new)]
    measure = name.replace("_", " ")
    sign, form = (-1, ".2%") if name == "hit_rate" else (1, ",.0f")  # Signed, a higher figure is worse.
    if any(figures[0]) and _is_unreported(new, name) and not (figures[1] and _is_unreported(old, name)):
        # A server that finds nothing in its cache may say nothing of it.
        known = format(statistics.median(figures[0]), form)
        return Row(measure, known, "n/a", "WORSE" if name == "hit_rate" else "not judged", UNREPORTED)
    if not all(figures):
        return None
    was, now = map(statistics.median, figures)
    slack = tolerance if name == "hit_rate" else tolerance * was
    before, after = ([sign * one for one in side] for side in figures)
    first = later = before
    if old[0].result["system"].get("cache") == "warm" and before:
        # A server that is never flushed may be cold in its first round. That counts only against a cold one.
        later = before[1:] or before
        first = before[:1] if before[0] > max(later) + slack else []
    # Where the answers are random so is the work, and even its median moves.
    if sign * (now - was) > slack + may_differ * _noise(later):
        return Row(measure, format(was, form), format(now, form), "WORSE")
    slack *= SAMPLED_SLACK if may_differ else 1
    for number, figure in enumerate(after, 1):
        alike = first if number == 1 else later
        if alike and figure - max(alike) > slack + _noise(alike):
            worst = format(abs(max(alike)), form), format(abs(figure), form)
            return Row(measure, *worst, "WORSE", f" in round {number}")
    return Row(measure, format(was, form), format(now, form), "ok")


def _is_unreported(side: Side, name: str) -> bool:
    """Whether a round that has other figures lacks this one."""
    return len(_rounds(side, name)) < len(_rounds(side, "latency_s.mean"))


def _noise(rounds: list[float]) -> float:
    return SPREADS * (max(rounds, default=0) - min(rounds, default=0))


def _rounds(side: Side, name: str) -> list[float]:
    figures = [figures_of(one) for cell in side for one in cell.result["repeats"] if one["complete"]]
    for one in figures:
        if one["hit_rate"] is not None:
            one["uncached_tokens"] = round(one["prompt_tokens"] * (1 - one["hit_rate"]))
    return [one[name] for one in figures if one.get(name) is not None]


def _answers(old: Side, new: Side, tolerance: float) -> Iterator[Row]:
    """Only an answer that every old round gave can be said to have changed."""
    before, after = (
        [cell.answers(n) for cell in side for n in range(len(cell.result["repeats"]))] for side in (old, new)
    )

    def given_in_all(answers: dict[Any, Any], rounds: list[dict[Any, Any]]) -> dict[Any, Any]:
        return {call: one for call, one in answers.items() if all((call, one) in r.items() for r in rounds)}

    if before[0]:
        stable = given_in_all(before[0], before)
        kept, varying = len(given_in_all(stable, after)), len(before[0]) - len(stable)
        note = f"; {varying} not judged, since the old rounds differ" * bool(varying)
        yield Row(
            "answers kept", str(len(stable)), str(kept), outcome(kept < (1 - tolerance) * len(stable)), note
        )
