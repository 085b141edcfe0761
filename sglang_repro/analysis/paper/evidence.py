"""What a verdict rests on: figures with their intervals, and whatever makes them too weak to decide."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Literal, NamedTuple

from sglang_repro.analysis.paper.optimisations import TREE_ATTENTION, is_optimised, optimisations_of
from sglang_repro.analysis.statistics.pairing import (
    bits_of,
    groups_of,
    on_the_same_programs,
    took_turns,
    unequal_work,
)
from sglang_repro.analysis.statistics.ratio import LEAST_ROUNDS, Estimate, Ratio
from sglang_repro.results.cells import Cell

Outcome = Literal["yes", "partly", "no"]


class Finding(NamedTuple):
    ours: str
    outcome: Outcome | None
    """None if the intervals allow more than one."""
    cells: Sequence[Cell]
    caveats: Sequence[str] = ()
    """Each alone makes it inconclusive."""

    @property
    def why_inconclusive(self) -> list[str]:
        straddles = ["the interval straddles the rule"] * (self.outcome is None)
        return list(dict.fromkeys([*_too_little_data(self.cells), *self.caveats])) or straddles


def grade(holds: bool, partly: bool) -> Outcome:
    return "yes" if holds else "partly" if partly else "no"


def judged(rule: Callable[..., Outcome], *estimates: Estimate) -> Outcome | None:
    """The rule's outcome, if it is the same at every end of the intervals."""
    outcomes = {rule(*ends) for ends in product(*(one.interval or [one.value] for one in estimates))}
    return outcomes.pop() if len(outcomes) == 1 else None


def _too_little_data(cells: Iterable[Cell]) -> Iterator[str]:
    for cell in cells:
        workload = cell.result["workload"]
        if len(cell.rounds) < LEAST_ROUNDS and not cell.is_simulated:  # A simulation repeats exactly.
            yield f"fewer than {LEAST_ROUNDS} rounds"
        if cell.result["status"] != "ok" or workload["size"] < workload["full_size"]:
            yield "a cell ran only in part"


class Gain(NamedTuple):
    ours: Cell
    baseline: Cell

    @property
    def estimate(self) -> Estimate:
        return Ratio.of_rounds(self.ours.speeds, self.baseline.speeds).estimate

    @property
    def caveats(self) -> list[str]:
        unequal = unequal_work(self.baseline, self.ours)
        caveats = [f"unequal work ({more:+.0%} {kind} tokens)" for kind, more in unequal]
        return caveats + ["the two did not take turns"] * (not took_turns(self.ours, self.baseline))


def find_gain(
    cells: Sequence[Cell], workload: str, is_baseline: Callable[[Cell], bool], mode: str = "throughput"
) -> Gain | None:
    """Over the fastest such baseline. Of several runs the best-founded counts, whatever it shows."""
    found = []
    for group in groups_of([one for one in cells if (one.workload, one.config["mode"]) == (workload, mode)]):
        gains = [Gain(ours, one) for one in filter(is_baseline, group) if (ours := _counterpart(one, group))]
        found += [min(gains, key=lambda gain: gain.estimate.value)] if gains else []
    return max(found, key=lambda gain: soundness(gain, gain.caveats), default=None)


def soundness(cells: Sequence[Cell], caveats: Sequence[str] = ()) -> tuple[bool, int, str]:
    """Orders runs: those without a caveat, then by their rounds, then by their date."""
    is_sound = not (caveats or any(_too_little_data(cells)))
    return is_sound, min(len(cell.rounds) for cell in cells), cells[0].result.get("created", "")


def _counterpart(baseline: Cell, group: list[Cell]) -> Cell | None:
    """Our engine at its precision. Against our own, what we added to the paper is alike on both sides."""

    def is_alike(cell: Cell) -> bool:
        has_addition = TREE_ATTENTION in (optimisations_of(cell) or ())
        return has_addition == bool(baseline.config["system"].get("tree_attention", True))

    same = [one for one in on_the_same_programs(baseline, group) if is_optimised(one)]
    same = [one for one in same if one is not baseline and bits_of(one) == bits_of(baseline)]
    return max(same, key=is_alike, default=None)
