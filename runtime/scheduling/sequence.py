"""A request as the scheduler sees it: tokens, and how many of them are computed."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sglang_repro.protocol import Origin, SamplingParams
from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.node import Node, Use
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.scheduling.sampler_state import SamplerState
from sglang_repro.runtime.scheduling.schedule_batch import SamplerInput

NO_OUTPUT = SamplingParams(max_new_tokens=0)


class Splicer(Protocol):
    """Fills parts of a prompt with KV that is cached for other positions."""

    def next_start(self, position: int) -> int | None:
        """Where the first part at or after this position starts."""

    def splice(
        self, sequence: TokenSequence, index: PrefixIndex, copy: Callable[[array[int], int], None]
    ) -> int:
        """Has slots copied to the sequence's next positions, each run with its shift. Returns how many."""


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
        # What its request asks for.
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.sampler_state = SamplerState(sampling, len(prompt), targets or {}, alternatives)
        self.allowed: bytes | None = None
        """What a constraint lets the next token be."""
        self.is_hint = is_hint
        self.origin = Origin()
        self.images: Sequence[Any] = ()
        self.splicer: Splicer | None = None
        self.leader: TokenSequence | None = None
        """One that computes the start of this one, which is not to be computed twice."""

        # Its place in the queue.
        self.arrival = 0
        """In the order of arrival."""
        self.arrival_step = 0
        self.arrival_time = 0.0
        self.key_bytes = b""
        """The start of its keys, by which the waiting queue finds its neighbours."""
        self.preemptions = self.preempted_at = 0
        """How often it was preempted, and how much of it was computed the last time."""
        self.changes: list[float] = []
        """When it was admitted, and then by turns when it was preempted and admitted again."""
        self.policy_error: BaseException | None = None

        # Its KV.
        self.slots: array[int] = slot_array()
        self.node: Node | None = None
        """While it runs, the end of its prefix in the index. Slots past that are its own."""
        self.use = Use()
        """Becomes the `last_use` of its nodes."""
        self.cached_tokens = len(prompt)
        """Prompt positions that this sequence has never had to compute, and no hint computed for it."""
        self.borrowed = 0
        """Up to here, its KV may have been computed by another sequence."""
        self.is_apart = False
        """It shares no KV any more."""
        self.table_row = self.unchanged = 0
        """The fields of these names in its next `Chunk`."""
        self._marks: dict[int, int] = {}

    @property
    def keys(self) -> list[int]:
        """What the index knows it by: its tokens, but for a mark wherever its KV parts from theirs."""
        if not self._marks:
            return self.tokens
        keys = self.tokens[:]
        for position, key in self._marks.items():
            keys[position : position + 1] = [key] * (position < len(keys))
        return keys

    @property
    def priority(self) -> int:
        return self.origin.priority

    def mark(self, position: int, reason: object) -> None:
        """From this position on, it shares KV only with sequences that are marked there for this reason."""
        digest = hashlib.blake2b(repr((self.keys[position], reason)).encode(), digest_size=8).digest()
        self._marks[position] = -1 - (int.from_bytes(digest) >> 1)

    def belong_to(self, origin: Origin) -> None:
        self.origin = origin
        if origin.namespace is not None:
            self.mark(0, origin.namespace)

    def set_apart(self) -> None:
        self.is_apart, self.splicer = True, None
        self.mark(0, self.arrival)

    def replace_from(self, keep: int, replacement: list[int]) -> None:
        self.tokens[keep:] = replacement
        self.sampler_state.forget_from(min(keep, len(self.tokens) - 1))

    @property
    def computed(self) -> int:
        return len(self.slots)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - len(self.slots)

    @property
    def is_decoding(self) -> bool:
        return self.prompt_length <= len(self.slots) == len(self.tokens) - 1

    @property
    def ready(self) -> int:
        """What one step may compute: all that is left, but not on into a part that could be copied."""
        start = self.splicer.next_start(self.computed) if self.splicer else None
        return self.uncomputed if start is None else min(self.uncomputed, max(1, start - self.computed))

    @property
    def outputs_left(self) -> int:
        return self.sampling.max_new_tokens - (len(self.tokens) - self.prompt_length)

    @property
    def reusable(self) -> int:
        """How much may come from the cache: everything before the first position whose logits are needed."""
        return min(self.sampler_state.targets, default=len(self.tokens) - 1)

    def take_sampler_inputs(self, start: int, end: int) -> list[SamplerInput]:
        """Which of these positions need logits."""
        inputs = self.sampler_state.take_targets(start, end)
        if end == len(self.tokens) and self.outputs_left > 0:
            inputs.append(self.sampler_state.input_for(self.tokens, end - 1, self.allowed))
        return inputs
