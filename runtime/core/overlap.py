"""Plans and queues the next step while this one runs, so that a GPU never waits for Python.

The next step needs the tokens that this one samples, but planning it needs only their number. So a sequence
goes on with a blank, which the runner fills on the device. Only the next step's sampling waits until the host
has seen the token, since masks and penalties depend on it. If the token turns out to end the sequence, or a
constraint jumps on from it, that row's logits are dropped.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

from sglang_repro.runtime.core.engine_core import EngineCore, RequestOutput
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, Pending, Runner, SamplerInput
from sglang_repro.runtime.scheduling.scheduler import ScheduleBatch
from sglang_repro.runtime.scheduling.sequence import TokenSequence

BLANK = 0


class SplitRunner(Runner, Protocol):
    """Can `launch` in two halves."""

    def forward(self, chunks: Sequence[Chunk]) -> None: ...

    def sample(self, inputs: Sequence[list[SamplerInput]]) -> Pending: ...


class OverlapCore(EngineCore):
    _runner: SplitRunner

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._in_flight: tuple[ScheduleBatch, Pending] | None = None
        self._blanks: set[TokenSequence] = set()
        """Those whose latest row is for a token that the host has not seen yet."""
        self._restarted: set[TokenSequence] = set()

    @property
    def is_idle(self) -> bool:
        return super().is_idle and self._in_flight is None

    def step(self) -> list[RequestOutput]:
        (current, wait), self._in_flight = self._in_flight or ({}, list), None
        with self.recorder.span("plan"):
            batch = self._schedule_after(current) if current else self._schedule()
        if chunks := list(batch.values()):
            with self.recorder.span("model", chunks):
                self._runner.forward(chunks)
        with self.recorder.span("model") if current else nullcontext():
            sampled = wait()
        with self.recorder.span("absorb"):
            outputs = self._process_outputs(current, sampled)
        restarted, self._restarted = self._restarted & batch.keys(), set()
        for sequence in restarted:
            sequence.sampler_state.put_back(batch[sequence].sampler_inputs)
        if restarted:  # Their rows have run already, and are now nobody's.
            batch = {TokenSequence([]) if one in restarted else one: chunk for one, chunk in batch.items()}
        if batch:
            with self.recorder.span("model"):
                self._in_flight = batch, self._sample(batch)
        return outputs

    def reset(self) -> None:
        self._in_flight, self._blanks = None, set()
        super().reset()

    def _schedule_after(self, current: ScheduleBatch) -> ScheduleBatch:
        """Empty if it has to wait: to choose whom to preempt, or because most rows may be jumped over."""
        inputs = [(sequence, one) for sequence, chunk in current.items() for one in chunk.sampler_inputs]
        sampling = {
            sequence: number
            for number, (sequence, one) in enumerate(inputs)
            if one.sampling and sequence in self._requests
        }
        if 2 * sum(sequence.allowed is not None for sequence in sampling) > len(current):
            return {}
        going_on = [sequence for sequence in sampling if sequence.outputs_left > 1]
        for sequence in going_on:
            sequence.tokens.append(BLANK)
        batch = {} if self._scheduler.would_preempt() else self._schedule()
        for sequence in going_on:
            sequence.tokens.pop()
            if sequence in batch:
                batch[sequence].follows = sampling[sequence]
                self._blanks.add(sequence)
        return batch

    def _sample(self, batch: ScheduleBatch) -> Pending:
        for sequence in self._blanks:
            chunk = batch[sequence]
            goes_on = sequence in self._requests and sequence.computed == len(sequence.tokens) == chunk.end
            state, allowed = sequence.sampler_state, sequence.allowed
            chunk.sampler_inputs = [state.input_for(sequence.tokens, chunk.start, allowed)] if goes_on else []
        self._blanks = set()
        return self._runner.sample([chunk.sampler_inputs for chunk in batch.values()])

    def _try_again(self, sequence: TokenSequence, chunk: Chunk) -> bool:
        self._drop_blank(sequence)
        self._blanks.discard(sequence)
        self._restarted.add(sequence)
        return super()._try_again(sequence, chunk)

    def _retire(self, sequence: TokenSequence) -> None:
        self._drop_blank(sequence)
        super()._retire(sequence)

    def _drop_blank(self, sequence: TokenSequence) -> None:
        if sequence in self._blanks:  # The row that was computed in vain is not cached.
            self._scheduler.rewrite(sequence, len(sequence.tokens), [])
