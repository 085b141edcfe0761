"""One step at a time: sequences catch up with their tokens under one budget.

There is no prefill or decode phase. A new prompt, a cache hit, a sampled token and a return from
preemption all leave a sequence with some tokens uncomputed, and a step computes as many as it can.

A prompt's chunk enters the index when it is planned, not after it has run. The next sequence admitted to
the same step therefore finds it, and a shared prefix is computed once at any depth. This is sound because
each layer writes all its KV before it attends. It means that a planned step must run: if it fails, the
scheduler must be thrown away.
"""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

from sglang_repro.protocol import Clock
from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.node import Use
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.scheduling.host_tier import HostTier
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, Move, MoveKind
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.scheduling.timed_pins import TimedPins
from sglang_repro.runtime.scheduling.waiting import KEY_BYTES, WaitingQueue

# Admission leaves each sequence room for this many outputs. Less preempts often; more keeps batches small.
RESERVED_OUTPUTS = 16
# A prompt is long if it has this many steps left, and short if it needs at most this share of one.
LONG_PREFILL_STEPS, SHORT_SHARE = 2, 0.25

ScheduleBatch = dict[TokenSequence, Chunk]
Hook = Literal["on_arrival", "on_admit", "on_finish", "on_program_end"]


class Policies(Protocol):
    """What a scheduler asks and tells its policies."""

    priority: Callable[[TokenSequence, int], Any]

    def victim(self, running: Sequence[TokenSequence]) -> TokenSequence: ...

    def tell(self, hook: Hook, subject: TokenSequence | str) -> None: ...

    def reset(self) -> None: ...


@dataclass
class WorkCounts:
    forward_passes: int = 0
    computed_tokens: int = 0
    jumped_tokens: int = 0
    evicted_tokens: int = 0
    preemptions: int = 0
    preempted_tokens: int = 0
    """Computed a second time by a sequence that was preempted."""
    host_cached_tokens: int = 0
    spliced_tokens: int = 0


class Scheduler:
    """The caller sees to it that each sequence, with its output, would fit in the pool alone."""

    def __init__(
        self,
        index: PrefixIndex,
        host: HostTier | None,
        policies: Policies,
        clock: Clock,
        *,
        step_tokens: int,
        starvation_steps: int | None,
        chunked_prefill: bool,
    ) -> None:
        self.index, self.host, self.policies, self.clock = index, host, policies, clock
        self.counts = WorkCounts()
        self.running: dict[TokenSequence, None] = {}  # An ordered set.
        self.waiting = WaitingQueue(index, policies.priority, starvation_steps)
        self.timed_pins = TimedPins(index)
        self._step_tokens, self._chunked_prefill = step_tokens, chunked_prefill
        self._arrivals = itertools.count(1)
        self._free_rows: list[int] = []
        self._moves: list[Move] = []
        """For the step being planned."""
        if host:
            index.before_evicting.append(lambda leaf: self._moves.extend(host.offload(leaf, index)))

    def add(self, sequence: TokenSequence) -> None:
        sequence.arrival, sequence.arrival_time = next(self._arrivals), self.clock.now()
        sequence.arrival_step = self.counts.forward_passes
        sequence.use = Use(sequence.origin)
        try:
            self.policies.tell("on_arrival", sequence)
            self.waiting.add(sequence)
        except BaseException:  # It is not taken in, and a policy that has heard of it must forget it.
            with suppress(Exception):
                self.policies.tell("on_finish", sequence)
            raise

    def remove(self, sequence: TokenSequence) -> None:
        """Take out a finished or cancelled sequence, between steps. What it computed stays cached."""
        host_hits = self.host.take_hits(sequence) if self.host else 0
        if sequence in self.running:
            self._publish(sequence)
            self.counts.host_cached_tokens += host_hits
            self.policies.tell("on_finish", sequence)
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.discard(sequence)
            self.policies.tell("on_finish", sequence)

    def distrust(self, sequence: TokenSequence) -> bool:
        """Its logits were not finite, so nobody else may find its KV. Returns whether it gets another try.

        It does if the fault may be in KV that it borrowed: a NaN spreads even to the earlier rows of a chunk,
        since a masked weight of 0 does not cancel it. Then it computes all by itself.
        """
        borrowed = sequence.borrowed
        self._publish(sequence)
        assert sequence.node is not None
        proven = self.index.hide_unproven(sequence.node)
        if sequence.is_apart or borrowed <= proven:
            return False
        self._vacate(sequence)
        sequence.set_apart()
        self.waiting.add(sequence)
        return True

    def flush(self) -> None:
        """Drop what no running sequence is using, from both tiers. Between steps."""
        self.timed_pins.expire(math.inf)
        listeners, self.index.before_evicting = self.index.before_evicting, []
        for tier in [self.index, self.host.index] if self.host else [self.index]:
            tier.evict(tier.evictable_tokens)
        self.index.before_evicting = listeners
        if not (self.running or self.waiting):
            self.policies.reset()

    def rewrite(self, sequence: TokenSequence, keep: int, replacement: list[int]) -> None:
        """Replace a running sequence's tokens from position `keep` on, between steps.

        The KV before that stays, but for the last token's if nothing follows: its logits are needed again.
        """
        assert sequence.node is not None
        sequence.replace_from(keep, replacement)
        sequence.key_bytes = sequence.key_bytes[: keep * KEY_BYTES]
        valid = min(keep, len(sequence.tokens) - 1)
        held = sequence.node
        self.index.pool.free(sequence.slots[max(valid, held.depth) :])
        if valid < held.depth:
            sequence.node = self.index.acquire(sequence.keys, valid)
            self.index.release(held)
            valid = sequence.node.depth
        del sequence.slots[valid:]
        sequence.unchanged = min(sequence.unchanged, valid)

    def schedule(self) -> ScheduleBatch:
        """Plan the next forward pass. It is empty only if there is no sequence at all."""
        preemptions_before = self.counts.preemptions
        self._moves = []
        self.timed_pins.expire(self.clock.now())
        for sequence in self.running:
            if sequence.splicer:
                copy = partial(self._copy, sequence, "within_pool")
                self.counts.spliced_tokens += sequence.splicer.splice(sequence, self.index, copy)
        while self.would_preempt():
            if not self.timed_pins.give_way():
                self._preempt(self.policies.victim(list(self.running)))
        shares = self._share_budget(self._kept_for_newcomer())
        batch = self._decode(
            [one for one in shares if one.prompt_length <= len(one.slots) == len(one.tokens) - 1]
        )
        batch |= {one: self._advance(one, count) for one, count in shares.items() if one not in batch}

        budget = self._step_tokens - sum(shares.values())
        if self.waiting and (self.counts.preemptions == preemptions_before or not batch):
            reserved = sum(map(self._outstanding, self.running))
            while budget > 0 and self.waiting and (admitted := self._admit_next(reserved)):
                count = min(admitted.ready, budget) if self._chunked_prefill else admitted.ready
                batch[admitted] = self._advance(admitted, count)
                budget -= count
                reserved += self._outstanding(admitted)

        if batch:
            next(iter(batch.values())).moves = self._moves  # `lend` may yet add to them.
            self.counts.forward_passes += 1
        self.counts.computed_tokens += self._step_tokens - budget
        return batch

    def lend(self, count: int) -> array[int]:
        """Slots for more rows of the step just planned, or none. The caller frees them, or hands them on."""
        if count > self.index.available_tokens:
            return slot_array()
        self.counts.computed_tokens += count
        return self._allocate(count)

    def would_preempt(self) -> bool:
        available = self.index.available_tokens
        return available < self._step_tokens and available < sum(self._share_budget().values())

    def _kept_for_newcomer(self) -> int:
        """A short request need not wait out a prompt that will fill the budget for several steps yet."""
        least = LONG_PREFILL_STEPS * self._step_tokens
        if not self.waiting or not (long := [one for one in self.running if one.uncomputed > least]):
            return 0
        front = self.waiting.front(self.counts.forward_passes)
        cached = self.index.match_length(front.keys, front.reusable)
        is_short = len(front.tokens) - cached <= SHORT_SHARE * self._step_tokens
        # It waits for what it shares with a running prompt, since that is to be computed once.
        own = front.keys[: cached + 1]
        is_apart = all(one.keys[: cached + 1] != own for one in self.running)
        is_later = all(front.arrival_step > one.arrival_step for one in long)
        return len(front.tokens) - cached if is_short and is_apart and is_later else 0

    def _share_budget(self, kept: int = 0) -> dict[TokenSequence, int]:
        """Those least behind go first, so a long prompt never holds up the ones that are decoding."""
        shares = {}
        budget = self._step_tokens - kept
        behind = {sequence: len(sequence.tokens) - len(sequence.slots) for sequence in self.running}
        for sequence in sorted(behind, key=behind.__getitem__):
            ready = sequence.ready if sequence.splicer else behind[sequence]
            if count := ready if ready < budget else budget:
                shares[sequence] = count
                budget -= count
        return shares

    def _outstanding(self, sequence: TokenSequence) -> int:
        """Slots to keep for it. The last output token is never computed, so it needs none."""
        return sequence.uncomputed + min(max(sequence.outputs_left - 1, 0), RESERVED_OUTPUTS)

    def _admit_next(self, reserved: int) -> TokenSequence | None:
        """Admit the front sequence if it fits. Nobody slips past it, or a large one could wait for ever."""
        sequence = self.waiting.front(self.counts.forward_passes)
        node = self.index.acquire(sequence.keys, sequence.reusable)
        if sequence.splicer and sequence.splicer.next_start(node.depth) == node.depth > 0:
            # What follows is copied at the start of the next step, and this one needs a row.
            self.index.release(node)
            node = self.index.acquire(sequence.keys, node.depth - 1)
        while self._outstanding(sequence) - node.depth + reserved > self.index.available_tokens:
            if self.running or not self.timed_pins.give_way():
                self.index.release(node)
                return None
        self.waiting.admit(sequence, self.counts.forward_passes)
        sequence.use.time = self.clock.now()
        self.index.record_hit(node, sequence.use)
        sequence.node, sequence.slots = node, self.index.slots_of(node)
        if self.host:
            self.host.restore(sequence, partial(self._copy, sequence, "from_host"))
        sequence.borrowed = sequence.computed
        lost = sequence.preempted_at - max(sequence.computed, sequence.cached_tokens)
        self.counts.preempted_tokens += max(lost, 0)
        if not sequence.is_hint:
            sequence.cached_tokens = min(sequence.cached_tokens, sequence.computed - self.index.claim(node))
        sequence.table_row = self._free_rows.pop() if self._free_rows else len(self.running)
        sequence.unchanged = 0
        self.running[sequence] = None
        self.policies.tell("on_admit", sequence)
        return sequence

    def _decode(self, sequences: list[TokenSequence]) -> ScheduleBatch:
        """`_advance` for those that are one output behind. They are most of a large batch, so it is lean."""
        batch = {}
        for sequence, slot in zip(sequences, self._allocate(len(sequences)), strict=True):
            start, unchanged = len(sequence.slots), sequence.unchanged
            sequence.slots.append(slot)
            sequence.unchanged = start + 1
            inputs = [sequence.sampler_state.input_for(sequence.tokens, start, sequence.allowed)]
            batch[sequence] = chunk = Chunk(sequence.tokens[start:], start, sequence.slots, start, inputs)
            chunk.lora_path = sequence.origin.lora_path
            chunk.table_row, chunk.unchanged = sequence.table_row, unchanged
        return batch

    def _advance(self, sequence: TokenSequence, count: int) -> Chunk:
        end = (start := len(sequence.slots)) + count
        sequence.slots += self._allocate(count)
        # Outputs are published when the sequence leaves; a node for each of them would only slow the tree.
        known = self._publish(sequence) if start < sequence.prompt_length else 0
        inputs = sequence.take_sampler_inputs(start, end)
        images = sequence.images if start < sequence.prompt_length else ()
        unchanged, sequence.unchanged = sequence.unchanged, end
        return Chunk(
            sequence.tokens[start:end],
            start,
            sequence.slots,
            max(start, known),
            inputs,
            images,
            lora_path=sequence.origin.lora_path,
            table_row=sequence.table_row,
            unchanged=unchanged,
        )

    def _copy(self, sequence: TokenSequence, kind: MoveKind, source: array[int], shift: int = 0) -> None:
        """Its next positions get the KV of these slots, and are not computed."""
        target = self._allocate(len(source))
        self._moves.append(Move(kind, source, target, shift))
        sequence.slots += target
        sequence.borrowed = sequence.computed

    def _allocate(self, count: int) -> array[int]:
        if (lacking := count - self.index.pool.free_tokens) > 0:
            self.counts.evicted_tokens += self.index.evict(lacking)
        return self.index.pool.allocate(count)

    def _publish(self, sequence: TokenSequence) -> int:
        """Put the computed tokens in the index, and return how many of them it knew."""
        assert sequence.node is not None
        keys, held, use = sequence.keys, sequence.node, sequence.use
        use.time = self.clock.now()
        sequence.node, known = self.index.insert(held, keys, sequence.slots, hint=sequence.is_hint, use=use)
        if known > held.depth:  # It takes the index's slots for those.
            sequence.unchanged = min(sequence.unchanged, held.depth)
            sequence.borrowed = max(sequence.borrowed, known)
        if not sequence.is_hint:
            self.index.claim(sequence.node)  # It has paid for these, or computed them itself.
        if sequence.node.depth > known:
            self.waiting.note_cached(sequence, known)
        return known

    def _preempt(self, sequence: TokenSequence) -> None:
        sequence.preemptions += 1
        sequence.preempted_at = sequence.computed
        self.counts.preemptions += 1
        self._publish(sequence)
        self._vacate(sequence)
        self.waiting.add(sequence)

    def _vacate(self, sequence: TokenSequence) -> None:
        assert sequence.node is not None
        del self.running[sequence]
        self._free_rows.append(sequence.table_row)
        self.index.pool.free(sequence.slots[sequence.node.depth :])
        self.index.release(sequence.node)
        sequence.node, sequence.slots = None, slot_array()
