"""Plans and queues the next step while this one runs, so that a GPU never waits for Python.

The next step needs the tokens that this one draws, but planning it needs only their number. So a sequence
goes on with a blank, which the runner fills on the device. If the token turns out to end the sequence, one
row was computed in vain.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sglang_repro.protocol import Clock
from sglang_repro.runtime.core import EngineCore, Step
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.scheduling.step import Launcher, Pending

BLANK = 0


class Flight(NamedTuple):
    step: Step
    readings: Pending


class LookaheadCore(EngineCore):
    def __init__(self, make_scheduler: Callable[[], Scheduler], runner: Launcher, clock: Clock) -> None:
        super().__init__(make_scheduler, runner, clock)
        self._launch = runner.launch
        self._flight: Flight | None = None
        self._blanks: set[TokenSequence] = set()
        """Those whose latest row is for a token that the host has not seen yet."""

    @property
    def idle(self) -> bool:
        return super().idle and self._flight is None

    def step(self) -> None:
        current, self._flight = self._flight, None
        with self._timed("plan"):
            step = self._scheduler.plan() if current is None else self._plan_after(current.step)
        if step:
            chunks = list(step.values())
            with self._timed("model", chunks):
                self._flight = Flight(step, self._launch(chunks))
        if current is not None:
            with self._timed("model"):
                readings = current.readings()
            with self._timed("absorb"):
                self._absorb(current.step, readings)
        self._blanks = set()

    def fail_all(self, error: BaseException) -> None:
        self._flight, self._blanks = None, set()
        super().fail_all(error)

    def _plan_after(self, current: Step) -> Step:
        """Empty if it has to wait: for a constraint to see its token, or to choose whom to preempt."""
        readouts = [(sequence, readout) for sequence, chunk in current.items() for readout in chunk.readouts]
        draws = {
            sequence: number
            for number, (sequence, readout) in enumerate(readouts)
            if readout.draw and sequence in self._calls
        }
        if any(sequence.allowed is not None for sequence in draws):
            return {}
        going_on = [sequence for sequence in draws if sequence.outputs_left > 1]
        for sequence in going_on:
            sequence.tokens.append(BLANK)
        step = {} if self._scheduler.would_preempt() else self._scheduler.plan()
        for sequence in going_on:
            sequence.tokens.pop()
            if sequence in step:
                step[sequence] = replace(step[sequence], follows=draws[sequence])
                self._blanks.add(sequence)
        return step

    def _retire(self, sequence: TokenSequence) -> None:
        if sequence in self._blanks:  # The row that was computed in vain is not cached.
            self._scheduler.rewrite(sequence, len(sequence.tokens), [])
        super()._retire(sequence)
