"""Guesses a sequence's next tokens, and checks the guesses in the pass that computes its last one.

A pass of few rows waits for the weights to arrive from memory, so a few more rows cost little. Each guessed
row gets the sampler input, and so the seed, that it would have had in a pass of its own. Its output is used
only if the tokens before it turn out as guessed. So the output is the same as without guesses, sampled too.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.core.engine_core import EngineCore, RequestOutput
from sglang_repro.runtime.scheduling.schedule_batch import BatchOutput, Chunk, SamplerOutput
from sglang_repro.runtime.scheduling.scheduler import ScheduleBatch
from sglang_repro.runtime.scheduling.sequence import TokenSequence

# A pass of more rows than this is bound by arithmetic, and gets no guesses.
DRAFT_ROWS = {"cpu": 8, "cuda": 64}
# For a match of this many tokens, how many to guess: a longer one is likelier to go on.
GUESSES = {8: 16, 4: 5, 2: 3, 1: 1}
# After this many drafts in a row have failed at once, each failure doubles a pause, up to this many steps.
FREE_FAILURES, LONGEST_PAUSE = 2, 16
# A match this long is tried even in a pause.
SURE_MATCH = 4


class NgramGuesser:
    """Guesses how a sequence goes on, from where its text has been seen before."""

    def __init__(self, sequence: TokenSequence, index: PrefixIndex) -> None:
        self._sequence, self._index = sequence, index
        self._text = array("q")
        self._failures = self._pause = 0

    def guess(self, most: int) -> list[int]:
        """What followed the whole text in the cache, or else what followed its end earlier in it."""
        sequence, self._pause = self._sequence, max(self._pause - 1, 0)
        assert sequence.node is not None
        is_hopeless = self._pause and self._failures > 2 * LONGEST_PAUSE.bit_length()
        if most < 1 or is_hopeless:
            return []
        seen = [] if self._pause else self._index.continuation(sequence.node, sequence.tokens, most)
        tokens = seen or self._repetition(most, SURE_MATCH if self._pause else 1)
        return list(takewhile(lambda token: token >= 0, tokens))  # Not the keys of an image.

    def note(self, accepted: int) -> None:
        self._failures = 0 if accepted else self._failures + 1
        doublings = self._failures - FREE_FAILURES
        self._pause = min(2**doublings, LONGEST_PAUSE) if doublings > 0 else 0

    def _repetition(self, most: int, shortest: int) -> list[int]:
        """As bytes, a search takes microseconds. Tokens that were rewritten since cost at worst a guess."""
        tokens, width = self._sequence.tokens, self._text.itemsize
        self._text[len(tokens) :] = array("q", tokens[len(self._text) :])
        text = self._text.tobytes()
        for length, count in GUESSES.items():
            at = text.rfind(text[-length * width :], 0, len(text) - width) if length >= shortest else -1
            if at >= 0 and at % width == 0:
                return tokens[at // width + length :][: min(count, most)]
        return []


@dataclass
class Draft:
    tokens: list[int]
    slots: array[int]
    """They become the sequence's one by one, as the guesses hold."""


class DraftingCore(EngineCore):
    def __init__(self, *parts: Any, device: str) -> None:
        super().__init__(*parts)
        self._rows = DRAFT_ROWS[device]
        self._guessers: dict[TokenSequence, NgramGuesser] = {}
        self._drafts: dict[TokenSequence, Draft] = {}
        self._drafted_tokens = self._accepted_tokens = 0

    def reset(self) -> None:
        self._guessers, self._drafts = {}, {}
        super().reset()

    def stats(self) -> dict[str, int]:
        return super().stats() | {
            "drafted_tokens": self._drafted_tokens,
            "accepted_tokens": self._accepted_tokens,
        }

    def _schedule(self) -> ScheduleBatch:
        batch = super()._schedule()
        spare_rows = self._rows - sum(len(chunk.tokens) for chunk in batch.values())
        decoding = [sequence for sequence, chunk in batch.items() if _can_draft(sequence, chunk)]
        for number, sequence in enumerate(decoding if spare_rows > 0 else ()):
            if sequence not in self._guessers:
                self._guessers[sequence] = NgramGuesser(sequence, self._scheduler.index)
            most = min(spare_rows // (len(decoding) - number), sequence.outputs_left - 1)
            tokens = self._guessers[sequence].guess(most)
            if tokens and (slots := self._scheduler.lend(len(tokens))):
                self._drafts[sequence] = Draft(tokens, slots)
                batch[sequence] = _extended(batch[sequence], sequence, self._drafts[sequence])
                spare_rows -= len(tokens)
        return batch

    def _process_outputs(self, batch: ScheduleBatch, sampled: BatchOutput) -> list[RequestOutput]:
        drafts, self._drafts = self._drafts, {}
        certain, guessed = [], {}
        for sequence, own in zip(batch, sampled, strict=True):
            count = len(own) - (len(drafts[sequence].tokens) if sequence in drafts else 0)
            certain.append(own[:count])
            guessed[sequence] = own[count:]
        outputs = super()._process_outputs(batch, certain)
        for sequence, draft in drafts.items():
            outputs += self._accept(sequence, batch[sequence], draft, guessed[sequence])
        return outputs

    def _accept(
        self, sequence: TokenSequence, chunk: Chunk, draft: Draft, sampled: list[SamplerOutput]
    ) -> list[RequestOutput]:
        outputs, accepted = [], 0
        positions = range(chunk.end - len(sampled), chunk.end)
        for position, token, output in zip(positions, draft.tokens, sampled, strict=True):
            # A stop ends the sequence, and retokenising takes computed tokens back.
            is_there = sequence in self._requests and sequence.computed == position
            if not is_there or sequence.tokens[position : position + 1] != [token]:
                break
            is_last = sequence.uncomputed == 1  # Not so within a jump, which needs only the KV.
            if is_last and not _allows(sequence.allowed, output.token):
                break
            sequence.slots.append(draft.slots[accepted])
            accepted += 1
            if is_last:
                outputs += super()._process_outputs({sequence: chunk}, [[output]])
        self._scheduler.index.pool.free(draft.slots[accepted:])
        self._drafted_tokens += len(draft.tokens)
        self._accepted_tokens += accepted
        if sequence in self._guessers:
            self._guessers[sequence].note(accepted)
        return outputs

    def _retire(self, sequence: TokenSequence) -> None:
        self._guessers.pop(sequence, None)
        super()._retire(sequence)


def _can_draft(sequence: TokenSequence, chunk: Chunk) -> bool:
    """A guessed row is sampled without its mask, which is not known yet. A token that wins among all also
    wins among those allowed; but a nucleus and log-probabilities would differ.
    """
    sampling = sequence.sampling
    is_cut = sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0)
    needs_mask = sequence.allowed is not None and (is_cut or sequence.sampler_state.alternatives is not None)
    return chunk.start >= sequence.prompt_length and not sequence.uncomputed and not needs_mask


def _extended(chunk: Chunk, sequence: TokenSequence, draft: Draft) -> Chunk:
    positions = range(chunk.end, chunk.end + len(draft.tokens))
    inputs = [sequence.sampler_state.input_for(sequence.tokens, at, None, draft.tokens) for at in positions]
    return replace(
        chunk,
        tokens=chunk.tokens + draft.tokens,
        slots=chunk.slots + draft.slots,
        sampler_inputs=chunk.sampler_inputs + inputs,
    )


def _allows(mask: bytes | None, token: int | None) -> bool:
    return mask is None or (
        token is not None and any(byte >> token % 8 & 1 for byte in mask[token // 8 :][:1])
    )
