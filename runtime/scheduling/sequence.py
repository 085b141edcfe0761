"""A request as the scheduler sees it: tokens, and how many of them are computed."""

from __future__ import annotations

import hashlib
import random
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang_repro.protocol import Origin, SamplingParams
from sglang_repro.runtime.cache.node import Node, Use
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.scheduling.schedule_batch import SamplerInput
from sglang_repro.runtime.scheduling.tally import Tally

NO_OUTPUT = SamplingParams(max_new_tokens=0)


class TokenSplice(NamedTuple):
    """From `position` on, a prompt repeats `source[source_from:]`, and may take that KV from the cache."""

    position: int
    source: list[int]
    """The `keys` under which it was cached."""
    source_from: int


class TokenSequence:
    def __init__(
        self,
        prompt: list[int],
        sampling: SamplingParams = NO_OUTPUT,
        targets: dict[int, tuple[int, ...]] | None = None,
        alternatives: int | None = None,
        *,
        is_hint: bool = False,
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.alternatives = alternatives
        self.is_hint = is_hint
        self.cached_tokens = len(prompt)
        """Prompt positions that this sequence has never had to compute, and no hint computed for it."""
        self.pictures: Sequence[Any] = ()
        self.allowed: bytes | None = None
        """What a constraint lets the next token be."""
        self.arrival = 0
        """Its place in the order of arrival."""
        self.arrival_step = 0
        self.arrival_time = 0.0
        self.spelling = b""
        """The start of its keys, as bytes, by which the waiting queue finds its neighbours."""
        self.use = Use()
        """Becomes the `last_use` of its nodes."""
        self.preemptions = self.preempted_at = 0
        """How often it was preempted, and how much of it was computed the last time."""
        self.host_tokens = self.spliced_tokens = 0
        """Of its prompt: what came back from the host tier, and what was copied from branches."""
        self.origin = Origin()
        self.end_tokens: Sequence[int] = ()
        """Banned until the output has `min_new_tokens`."""
        self.splices: list[TokenSplice] = []
        """In order of position. Set through `splice`."""
        self._renamed: dict[int, int] = {}
        self.table_row = self.unchanged = 0
        """For its next chunk."""
        self.slots: array[int] = slot_array()
        self.node: Node | None = None
        """While it runs, the end of its prefix in the index. Slots past that are its own."""
        self.borrowed = 0
        """Up to here, its KV may have been computed by another sequence."""
        self.is_apart = False
        """It shares no KV any more."""
        self._targets = dict(targets or {})
        self._tally = Tally(len(prompt))
        self.seed = random.SystemRandom().getrandbits(64) if sampling.seed is None else sampling.seed

    @property
    def keys(self) -> list[int]:
        """What the index knows it by: its tokens, but for a mark wherever its KV parts from theirs."""
        if not self._renamed:
            return self.tokens
        keys = self.tokens[:]
        for position, key in self._renamed.items():
            keys[position : position + 1] = [key] * (position < len(keys))
        return keys

    @property
    def priority(self) -> int:
        return self.origin.priority

    def belong_to(self, origin: Origin) -> None:
        """It then shares KV only with sequences of that namespace."""
        self.origin = origin
        if origin.namespace is not None:
            self._rename(0, origin.namespace)

    def splice(self, splice: TokenSplice) -> None:
        """Spliced KV is not what these tokens would compute, so it is cached apart."""
        self.splices.append(splice)
        self._rename(splice.position, splice)

    def set_apart(self) -> None:
        self.is_apart, self.splices = True, []
        self._rename(0, self.arrival)

    def replace_from(self, keep: int, replacement: list[int]) -> None:
        self.tokens[keep:] = replacement
        if self._tally.length > min(keep, len(self.tokens) - 1):
            self._tally = Tally(self.prompt_length)

    def _rename(self, position: int, reason: object) -> None:
        digest = hashlib.blake2b(repr((self.keys[position], reason)).encode(), digest_size=8).digest()
        self._renamed[position] = -1 - (int.from_bytes(digest) >> 1)

    @property
    def computed(self) -> int:
        return len(self.slots)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - len(self.slots)

    @property
    def ready(self) -> int:
        """What one step may compute: all that is left, but not on into a branch that could be copied."""
        done = len(self.slots)
        for splice in self.splices:
            if splice.position >= done:
                return min(len(self.tokens) - done, max(1, splice.position - done))
        return len(self.tokens) - done

    @property
    def outputs_left(self) -> int:
        return self.sampling.max_new_tokens - (len(self.tokens) - self.prompt_length)

    @property
    def reusable(self) -> int:
        """How much may come from the cache: everything before the first position whose logits are needed."""
        return min(self._targets, default=len(self.tokens) - 1)

    def take_sampler_inputs(self, start: int, end: int) -> list[SamplerInput]:
        """Which of these positions need logits. A target is asked for once, even across a preemption."""
        inputs = [
            SamplerInput(position, self._targets.pop(position), alternatives=self.alternatives)
            for position in (range(start, end) if self._targets else ())
            if position in self._targets
        ]
        if end == len(self.tokens) and self.outputs_left > 0:
            inputs.append(self.sampler_input(end - 1, self.allowed))
        return inputs

    def put_back(self, inputs: Sequence[SamplerInput]) -> None:
        """Their outputs were of no use, so they will be asked for again."""
        self._targets |= {one.position: one.targets for one in inputs if one.targets}

    def sampler_input(
        self, position: int, allowed: bytes | None, guessed: Sequence[int] = ()
    ) -> SamplerInput:
        """For the token after this one, which may follow guessed ones."""
        sampling, prompt, seed = self.sampling, self.prompt_length, self.seed
        tally = self._tally_up_to(position, guessed) if sampling.has_penalties else None
        banned = self.end_tokens if position + 1 - prompt < sampling.min_new_tokens else ()
        return SamplerInput(position, (), sampling, seed, allowed, self.alternatives, tally, banned)

    def _tally_up_to(self, position: int, guessed: Sequence[int]) -> Tally:
        """The last token may be a blank, so it is counted for good only once another follows."""
        self._tally.extend(self.tokens[self._tally.length : -1])
        return self._tally.plus([self.tokens[-1], *guessed][: position + 1 - self._tally.length])
