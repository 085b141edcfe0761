"""What a verdict rests on: figures with their intervals, and whatever makes them too weak to decide."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from sglang_repro.analysis.paper.optimisations import TREE_ATTENTION, is_optimised, optimisations_of
from sglang_repro.analysis.statistics.engines import PAPERS_RULES, TODAYS_RULES, rules_of
from sglang_repro.analysis.statistics.pairing import (
    bits_of,
    groups_of,
    on_the_same_programs,
    took_turns,
    unequal_work,
)
from sglang_repro.analysis.statistics.ratio import LEAST_ROUNDS, Estimate, Ratio
from sglang_repro.results.cells import Cell

# A gain is as large as the paper's from this share of it, and is there from the least that is worth having.
NEAR, LEAST_GAIN = 0.8, 1.1
WIDEST = 1.5  # An interval whose ends are further apart is not "about" anything.
YES, SMALL, PARTLY, NO, OPEN = "yes", "yes, but perhaps under 1.1x", "partly", "no", "cannot tell"
NO_CONTRAST = "the control does not tell the two sides apart"


class Finding(NamedTuple):
    ours: str
    effect: str
    """Whether it is there, by the figures alone."""
    size: str
    """How it compares with the paper's."""
    cells: Sequence[Cell]
    caveats: Sequence[str] = ()

    @property
    def weaknesses(self) -> list[str]:
        """Each alone leaves the claim open, whatever the figures."""
        return list(dict.fromkeys([*_too_little_data(self.cells), *self.caveats]))

    @property
    def answers(self) -> tuple[str, str]:
        """Whether the effect is there, and its size."""
        weak = "; ".join(self.weaknesses)
        return (f"{OPEN}: {weak}", "") if weak else (self.effect, self.size)


class Source(NamedTuple):
    is_simulated: bool
    rules: str

    def __str__(self) -> str:
        return f"{'Simulated' if self.is_simulated else 'Measured'}, {self.rules}"


def sources(
    cells: Sequence[Cell], model: str | None, *, needs_model: bool = False
) -> dict[Source, list[Cell]]:
    """A simulation counts only if it is of the paper's model. As in the paper, nothing is quantised."""
    found: dict[Source, list[Cell]] = {
        Source(*one): [] for one in product((False, True), (PAPERS_RULES, TODAYS_RULES))
    }
    for cell in cells:
        if not cell.is_measured or cell.result["system"].get("quantization", "none") != "none":
            continue
        is_its_model = not model or model in cell.result["model"]["path"].lower()
        if (is_its_model or not (cell.is_simulated or needs_model)) and (rules := rules_of(cell)):
            found[Source(cell.is_simulated, rules)].append(cell)
    return found


def grade(holds: bool, partly: bool) -> str:
    return YES if holds else PARTLY if partly else NO


def judged(rule: Callable[..., str], *estimates: Estimate) -> str:
    """The rule's answer, if it is the same at every end of the intervals."""
    answers = sorted({rule(*ends) for ends in product(*(one.ends for one in estimates))})
    return answers[0] if len(answers) == 1 else f"{OPEN}: the interval allows {' and '.join(answers)}"


def is_there(gain: Estimate) -> str:
    low, high = gain.ends
    if low >= LEAST_GAIN or high < LEAST_GAIN:
        return grade(low >= LEAST_GAIN, False)
    return SMALL if low > 1 else f"{OPEN}: the interval includes no gain, and one of {high:.2f}x"


def share_of(theirs: float, ours: Estimate) -> str:
    low, high = (end / theirs for end in ours.ends)
    return Estimate(ours.value / theirs, ours.interval and (low, high)).spelled("{:.0%}", "")


def beside(theirs: float, ours: Estimate, whose: str = "the paper's") -> str:
    """Says whether our gain is at least, about or under 80% of theirs."""
    low, high = (end / theirs for end in ours.ends)
    if low < NEAR <= high and high > WIDEST * low:
        return f"{OPEN}: {share_of(theirs, ours)} of {whose}"
    side = "at least" if low >= NEAR else "under" if high < NEAR else "about"
    return f"{side} {NEAR:.0%} of {whose}: {share_of(theirs, ours)}"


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
        is_fair = self.ours.is_simulated or took_turns(self.ours, self.baseline)
        return caveats + ["the two did not take turns"] * (not is_fair)

    def finding(self, theirs: float) -> Finding:
        ours = self.estimate
        return Finding(ours.spelled(), is_there(ours), beside(theirs, ours), self, self.caveats)


def find_gain(
    cells: Sequence[Cell], workload: str, is_baseline: Callable[[Cell], bool], mode: str = "throughput"
) -> Gain | None:
    """The gain over the fastest such baseline. Of several runs the soundest counts, whatever it shows."""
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
    """Our optimised engine with the baseline's precision, rules and, if one ran, tree attention."""

    def is_alike(cell: Cell) -> bool:
        has_addition = TREE_ATTENTION in (optimisations_of(cell) or ())
        return has_addition == bool(baseline.config["system"].get("tree_attention", True))

    same = [one for one in on_the_same_programs(baseline, group) if is_optimised(one)]
    same = [one for one in same if one is not baseline and bits_of(one) == bits_of(baseline)]
    same = [one for one in same if rules_of(one) == rules_of(baseline)]
    return max(same, key=is_alike, default=None)
