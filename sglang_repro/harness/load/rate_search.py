"""`mode=search`: the highest rate that a system keeps up within the target, by bisection."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

from sglang_repro.harness.load.driver import Repeat
from sglang_repro.harness.load.fixed_rate import SteadyLoad
from sglang_repro.results.record import Step, deciding

# Short runs, and then long ones, go on until a rate that was kept and one that was not are this close.
ROUGHLY, PRECISION = 1.1, 1.025
# In programs at once on an idle system: where it starts, since a high rate fails quickly and a low
# one passes slowly; and where it gives up, since they then hardly ever meet.
FIRST_OVERLAP, LEAST_OVERLAP = 4, 0.02
HIGHEST_RATE = 1e5
# A rate that was missed is tried again if a higher one had a p95 this many times shorter.
MOST_INVERSION = 3


def search(load: SteadyLoad, label: str, earlier: Sequence[list[Step]]) -> tuple[Repeat, list[Step]]:
    """The run at the highest rate that was kept, or else the last; and every step.

    `earlier` has the steps of each repeat before.
    """
    idle, step = load.offer(0)
    if step["verdict"] != "ok":
        return idle, [step]
    bisection = _Bisection(load, label, idle, step, [step for steps in earlier for step in steps])
    if not (guess := earlier and capacity_of(earlier[-1])):
        guess = bisection.run(FIRST_OVERLAP * bisection.alone, 2, is_long=False)
    if guess:
        bisection.run(guess, PRECISION, is_long=True)
    return bisection.best, bisection.steps


def hold(load: SteadyLoad, rate: float) -> tuple[Repeat, list[Step]]:
    """One given rate. A short run settles it only if it fails, or passes with much to spare."""
    repeat, step = load.offer(rate)
    if step["verdict"] != "ok" or load.is_clear(repeat):
        return repeat, [step]
    repeat, confirmed = load.offer(rate, is_long=True)
    return repeat, [{**step, "is_tentative": True}, confirmed]


def is_bad_input(repeat: Repeat) -> bool:
    """Whether a program failed through no fault of the system, and so would at any load."""
    return any(outcome.error_kind in ("unsupported", "other") for outcome in repeat.outcomes)


class _Bisection:
    def __init__(self, load: SteadyLoad, label: str, idle: Repeat, step: Step, seen: list[Step]) -> None:
        self._load, self._label, self._seen = load, label, seen
        self.best, self.steps = idle, [step]
        self.alone = min(step["programs_per_s"] or math.inf, HIGHEST_RATE / 100)

    def run(self, rate: float, stride: float, *, is_long: bool) -> float:
        """Returns the highest rate that it kept, or 0 if there is none or the search cannot go on."""
        precision, before = PRECISION if is_long else ROUGHLY, self.steps[1:]
        low, high, completed = 0.0, math.inf, math.inf
        while high > 1.01 * precision * low and LEAST_OVERLAP * self.alone < rate < HIGHEST_RATE:
            repeat, step = self._try(rate := float(f"{rate:.3g}"), is_long)
            verdict = step["verdict"]
            if verdict == "cut short":
                self.best = replace(self.best, interrupted=True, timed_out=repeat.timed_out)
                return 0
            for overruled in before:
                overruled["is_tentative"] = True
            if verdict in ("ok", "unequal work") or not low:
                self.best = repeat
            if verdict == "unequal work" or (is_bad_input(repeat) and not low):
                return 0
            low, high = (rate, high) if verdict == "ok" else (low, rate)
            if verdict == "backlog":  # What it completed meanwhile is a good guess at its limit.
                completed = step["programs_per_s"] or completed
            rate = low * stride if high == math.inf else math.sqrt(low * high) or high / stride
            rate = min(rate, completed / precision**2 if not low else max(completed, low * precision))
            completed, stride = completed if low < completed else math.inf, min(stride**2, 4 if low else 2)
        return low

    def _try(self, rate: float, is_long: bool) -> tuple[Repeat, Step]:
        repeat, step = self._offer(rate, is_long)
        higher = [other for other in [*self._seen, *self.steps] if other["rate"] > rate]
        if step["verdict"] in ("target", "backlog") and any(_belies(other, step) for other in higher):
            step["is_tentative"] = True  # The machine may have stalled.
            return self._offer(rate, is_long)
        return repeat, step

    def _offer(self, rate: float, is_long: bool) -> tuple[Repeat, Step]:
        repeat, step = self._load.offer(rate, is_long=is_long)
        self.steps.append(step)
        length = ", in a long run" * is_long
        print(f"{self._label}: {rate:g} programs/s{length}: {step['verdict']}", file=sys.stderr)
        return repeat, step


def _belies(higher: Step, step: Step) -> bool:
    return any(
        MOST_INVERSION * (higher[name]["p95"] or math.inf) < (step[name]["p95"] or 0)
        for name in ("latency_s", "ttft_s", "tpot_s")
    )


def capacity_of(steps: Sequence[Step]) -> float | None:
    """0 if no rate was kept, and None if that says nothing of the system's speed."""
    kept = max((step["rate"] for step in deciding(steps) if step["verdict"] == "ok"), default=0.0)
    last = steps[-1]["verdict"]
    return (
        None if last == "unequal work" or (not kept and last in ("cut short", "failures", "client")) else kept
    )
