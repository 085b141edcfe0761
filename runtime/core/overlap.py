"""Plans and queues the next step while this one runs, so that a GPU never waits for Python.

The next step needs the tokens that this one samples, but planning it needs only their number. So a sequence
goes on with a blank, which the runner fills on the device. If the token turns out to end the sequence, one
row was computed in vain.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from sglang_repro.runtime.core.engine_core import EngineCore, RequestOutput
from sglang_repro.runtime.scheduling.schedule_batch import Pending
from sglang_repro.runtime.scheduling.scheduler import ScheduleBatch
from sglang_repro.runtime.scheduling.sequence import TokenSequence

BLANK = 0


class OverlapCore(EngineCore):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._in_flight: tuple[ScheduleBatch, Pending] | None = None
        self._blanks: set[TokenSequence] = set()
        """Those whose latest row is for a token that the host has not seen yet."""

    @property
    def is_idle(self) -> bool:
        return super().is_idle and self._in_flight is None

    def step(self) -> list[RequestOutput]:
        (current, wait), self._in_flight = self._in_flight or ({}, list), None
        with self.recorder.span("plan"):
            batch = self._schedule_after(current) if current else self._scheduler.schedule()
        if chunks := list(batch.values()):
            with self.recorder.span("model", chunks):
                self._in_flight = batch, self._runner.launch(chunks)
        with self.recorder.span("model") if current else nullcontext():
            sampled = wait()
        with self.recorder.span("absorb"):
            outputs = self._process_outputs(current, sampled)
        self._blanks = set()
        return outputs

    def reset(self) -> None:
        self._in_flight, self._blanks = None, set()
        super().reset()

    def _schedule_after(self, current: ScheduleBatch) -> ScheduleBatch:
        """Empty if it has to wait: for a constraint to see its token, or to choose whom to preempt."""
        inputs = [(sequence, one) for sequence, chunk in current.items() for one in chunk.sampler_inputs]
        sampling = {
            sequence: number
            for number, (sequence, one) in enumerate(inputs)
            if one.sampling and sequence in self._requests
        }
        if any(sequence.allowed is not None for sequence in sampling):
            return {}
        going_on = [sequence for sequence in sampling if sequence.outputs_left > 1]
        for sequence in going_on:
            sequence.tokens.append(BLANK)
        batch = {} if self._scheduler.would_preempt() else self._scheduler.schedule()
        for sequence in going_on:
            sequence.tokens.pop()
            if sequence in batch:
                batch[sequence] = replace(batch[sequence], follows=sampling[sequence])
                self._blanks.add(sequence)
        return batch

    def _retire(self, sequence: TokenSequence) -> None:
        if sequence in self._blanks:  # The row that was computed in vain is not cached.
            self._scheduler.rewrite(sequence, len(sequence.tokens), [])
        super()._retire(sequence)
