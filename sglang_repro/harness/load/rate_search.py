"""`mode=search`: the highest rate that a system keeps up within the target, by bisection."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from statistics import geometric_mean

from sglang_repro.harness.load.driver import Repeat
from sglang_repro.harness.load.fixed_rate import FixedRateLoad
from sglang_repro.results.record import Step, deciding

# Short runs, and then those that decide, go on until a kept rate and a missed one are this close.
ROUGHLY, PRECISION = 1.1, 1.03
# In programs at once on an idle system: where it starts, since a high rate fails quickly and a low
# one passes slowly; and where it gives up, since they then hardly ever meet.
FIRST_OVERLAP, LEAST_OVERLAP = 4, 0.02
HIGHEST_RATE = 1e5
# This share of the throughput under overload builds no backlog.
SURELY_BELOW = 0.98
# A later repeat starts close to the answer, so its stride grows only after this many runs.
EVEN_STRIDES = 3
# A rate that was missed is tried again if a higher one had a p95 this many times shorter.
MOST_INVERSION = 3


class RateSearch:
    """The first repeat finds the rate roughly, and each starts its deciding runs from what is known."""

    def __init__(self) -> None:
        self._earlier_steps: list[Step] = []
        self._answers: list[float] = []
        self._short_runs_up_to = 0.0

    def run(self, load: FixedRateLoad, label: str) -> tuple[Repeat, list[Step]]:
        """One repeat: the run at the highest rate that was kept, or else the last; and every step."""
        idle, step = load.run(0)
        if step["verdict"] != "ok":
            return idle, [step]
        self._load, self._label, self._best, self._steps = load, label, idle, [step]
        self._rate_alone = min(step["programs_per_s"] or math.inf, HIGHEST_RATE / 100)
        guess = geometric_mean(self._answers) if self._answers else self._first_guess()
        if guess and (answer := self._bisect(guess, PRECISION, decides=True)):
            self._answers.append(answer)
        self._earlier_steps += self._steps
        return self._best, self._steps

    def _first_guess(self) -> float:
        """Under a loose target the answer is near the saturated throughput. Short runs decide below it."""
        low = self._bisect(FIRST_OVERLAP * self._rate_alone, 2, decides=False)
        if low and self._load.has_much_room(self._best):
            completed = (step["programs_per_s"] or 0 for step in self._steps if step["verdict"] == "backlog")
            self._short_runs_up_to = _rounded(SURELY_BELOW * max(completed, default=0))
        return min(low, self._short_runs_up_to or low)

    def _bisect(self, rate: float, stride: float, *, decides: bool) -> float:
        """Returns the highest rate that it kept, or 0 if there is none or the search cannot go on."""
        precision, before = PRECISION if decides else ROUGHLY, self._steps[1:]
        low, high, completed, runs = 0.0, math.inf, math.inf, count(1)
        while high > 1.01 * precision * low and LEAST_OVERLAP * self._rate_alone < rate < HIGHEST_RATE:
            repeat, step = self._try(rate := _rounded(rate), decides)
            verdict = step["verdict"]
            if verdict == "cut short":
                self._best = replace(self._best, interrupted=True, timed_out=repeat.timed_out)
                return 0
            if verdict == "failures" and not is_bad_input(repeat) and self._is_down():
                return 0
            _overrule(before)
            if verdict in ("ok", "unequal work") or not low:
                self._best = repeat
            if verdict == "unequal work" or (is_bad_input(repeat) and not low):
                return 0
            low, high = (rate, high) if verdict == "ok" else (low, rate)
            if verdict == "backlog":  # What it completed meanwhile is a good guess at its limit.
                completed = step["programs_per_s"] or completed
            rate = low * stride if high == math.inf else math.sqrt(low * high) or high / stride
            rate = min(rate, max(completed, low * precision))
            completed = completed if low < completed else math.inf
            if not self._answers or next(runs) >= EVEN_STRIDES:
                stride = min(stride**2, 4 if low else 2)
        return low

    def _is_down(self) -> bool:
        """Whether the system now fails even without load. It would then miss any rate, whatever it can do."""
        idle, step = self._load.run(0)
        if is_down := step["verdict"] in ("failures", "cut short"):
            _overrule(self._steps)
            self._best, self._steps = idle, [*self._steps, step]
        return is_down

    def _try(self, rate: float, decides: bool) -> tuple[Repeat, Step]:
        repeat, step = self._play(rate, decides)
        higher = [other for other in [*self._earlier_steps, *self._steps] if other["rate"] > rate]
        if step["verdict"] in ("target", "backlog") and any(_is_far_quicker(one, step) for one in higher):
            step["is_tentative"] = True  # The machine may have stalled.
            return self._play(rate, decides)
        return repeat, step

    def _play(self, rate: float, decides: bool) -> tuple[Repeat, Step]:
        if decides and rate <= self._short_runs_up_to:
            repeat, steps = self._load.run_until_sure(rate, self._short_runs_up_to)
        else:
            repeat, step = self._load.run(rate, is_long=decides)
            steps = [step]
        self._steps += steps
        for step in steps:
            played = f"{rate:g} programs/s, {step['programs']} programs"
            print(f"{self._label}: {played}: {step['verdict']}", file=sys.stderr)
        return repeat, step


def is_bad_input(repeat: Repeat) -> bool:
    """Whether a program failed through no fault of the system, and so would at any load."""
    return any(outcome.error_kind in ("unsupported", "other") for outcome in repeat.outcomes)


def _overrule(steps: Sequence[Step]) -> None:
    for step in steps:
        step["is_tentative"] = True


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")


def _is_far_quicker(one: Step, other: Step) -> bool:
    """Near saturation, waits grow with the root of a run's length, which is no sign of a stall."""
    factor = MOST_INVERSION * math.sqrt(max(1, other["programs"] / (one["programs"] or 1)))
    return any(
        factor * (one[name]["p95"] or math.inf) < (other[name]["p95"] or 0)
        for name in ("latency_s", "ttft_s", "tpot_s")
    )


def capacity_of(steps: Sequence[Step]) -> float | None:
    """0 if no rate was kept, and None if that says nothing of the system's speed."""
    kept = max((step["rate"] for step in deciding(steps) if step["verdict"] == "ok"), default=0.0)
    last = steps[-1]["verdict"]
    says_nothing = last == "unequal work" or (not kept and last in ("cut short", "failures", "client"))
    return None if says_nothing else kept
