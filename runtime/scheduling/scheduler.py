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
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

from sglang_repro.protocol import Clock
from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.node import Node, Use
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.scheduling.host_tier import HostTier
from sglang_repro.runtime.scheduling.resumption import Resumption
from sglang_repro.runtime.scheduling.rules import StepRules
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, Move, MoveKind
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.scheduling.timed_pins import TimedPins
from sglang_repro.runtime.scheduling.waiting import KEY_BYTES, WaitingQueue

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
    prefill_tokens: int = 0
    """Of those computed: a prompt's, and what a preemption undid."""
    jumped_tokens: int = 0
    evicted_tokens: int = 0
    preemptions: int = 0
    preempted_tokens: int = 0
    """Computed a second time by a sequence that was preempted."""
    host_cached_tokens: int = 0
    spliced_tokens: int = 0
    uncheckpointed_tokens: int = 0
    """Of a prompt: matched, but computed again for want of a checkpoint."""


class Scheduler:
    """The caller sees to it that each sequence, with its output, would fit in the pool alone."""

    def __init__(
        self,
        index: PrefixIndex,
        host: HostTier | None,
        policies: Policies,
        clock: Clock,
        rules: StepRules,
        make_resumption: Callable[..., Resumption] | None = None,
    ) -> None:
        self.index, self.host, self.policies, self.clock = index, host, policies, clock
        self.counts = WorkCounts()
        self.running: dict[TokenSequence, None] = {}  # An ordered set.
        self.waiting = WaitingQueue(index, policies.priority, rules.starvation_steps)
        self.timed_pins = TimedPins(index)
        self._rules, self._step_tokens, self._admission = rules, rules.step_tokens, rules.admission
        self._output_share = rules.admission.first_share
        self.steps_until_admission = 0
        self._followers: dict[TokenSequence, list[TokenSequence]] = {}
        self._arrivals = itertools.count(1)
        self._free_rows: list[int] = []
        self._moves: list[Move] = []
        """For the next step to be handed out."""
        self._handed_moves: list[Move] = []
        self._unpublished: list[TokenSequence] = []
        self.resumption: Resumption | None = None
        if make_resumption:
            self.resumption = make_resumption(
                moves=self._moves, publish=self._publish, make_room=self._make_room
            )
        if host:
            index.before_evicting.append(lambda leaf: self._moves.extend(host.offload(leaf, index)))

    def add(self, sequence: TokenSequence) -> None:
        if sequence.leader and self._rules.cache_prompts != "planned":
            self._followers.setdefault(sequence.leader, []).append(sequence)
            sequence.leader = None
            return
        sequence.arrival, sequence.arrival_time = next(self._arrivals), self.clock.now()
        sequence.arrival_step = self.counts.forward_passes
        sequence.use = Use(sequence.origin)
        self.policies.tell("on_arrival", sequence)
        try:
            self.waiting.add(sequence)
        except BaseException:  # It is not taken in, and a policy that has heard of it must forget it.
            self.policies.tell("on_finish", sequence)
            raise

    def remove(self, sequence: TokenSequence) -> None:
        """Take out a finished or cancelled sequence, between steps. What it computed stays cached."""
        host_hits = self.host.take_hits(sequence) if self.host else 0
        if sequence in self.running:
            self._leave_cached(sequence)
            self.counts.host_cached_tokens += host_hits
            self.policies.tell("on_finish", sequence)
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.discard(sequence)
            self.policies.tell("on_finish", sequence)
        for follower in self._followers.pop(sequence, ()):
            self.add(follower)

    def distrust(self, sequence: TokenSequence) -> bool:
        """Its logits were not finite, so nobody else may find its KV. Returns whether it gets another try.

        It does if the fault may be in KV that it borrowed: a NaN spreads even to the earlier rows of a chunk,
        since a masked weight of 0 does not cancel it. Then it computes all by itself.
        """
        borrowed = sequence.borrowed
        self._publish(sequence)
        if self.resumption:
            self.resumption.distrust(sequence)
        assert sequence.node is not None
        proven = self.index.hide_unproven(sequence.node)
        if sequence.is_apart or borrowed <= proven:
            return False
        self._vacate(sequence)
        sequence.set_apart()
        self._send_back(sequence)
        return True

    def flush(self) -> None:
        """Drop what no running sequence is using, from both tiers. Between steps."""
        self.timed_pins.expire(math.inf)
        if self.resumption:
            self.resumption.store.evict(self.index.pool.capacity)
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
        sequence.replace_from(keep, replacement)
        sequence.key_bytes = sequence.key_bytes[: keep * KEY_BYTES]
        valid = min(keep, len(sequence.tokens) - 1)
        if self.resumption and valid < sequence.computed:
            self.resumption.rewind(sequence, valid, partial(self._truncate, sequence))
        else:
            self._truncate(sequence, valid)

    def cached_length(self, sequence: TokenSequence) -> int:
        """How much of it would come from the cache, if it were admitted now."""
        if not self.resumption:
            return self.index.match_length(sequence.keys, sequence.reusable)
        node, _ = self._acquire_start(sequence)
        self.index.release(node)
        return node.depth

    def schedule(self) -> ScheduleBatch:
        """Plan the next forward pass. It is empty only if there is no sequence at all."""
        preemptions_before = self.counts.preemptions
        self.timed_pins.expire(self.clock.now())
        for sequence in filter(self.running.__contains__, self._unpublished):
            self._publish(sequence)
        self._unpublished = []
        if self.resumption:
            self.resumption.settle()
        for sequence in self.running:
            if sequence.splicer:
                copy = partial(self._copy, sequence, "within_pool")
                self.counts.spliced_tokens += sequence.splicer.splice(sequence, self.index, copy)
        while self.would_preempt():
            if not self.timed_pins.give_way():
                self._preempt(self.policies.victim(list(self.running)))
        if has_preempted := self.counts.preemptions > preemptions_before:
            self._output_share = self._admission.risen(self._output_share)
        kept, prefill_first = self._kept_for_newcomer(), self._rules.prefill_first
        first = [one for one in self.running if not one.is_decoding] if prefill_first else self.running
        batch = self._catch_up(first, kept)
        running_before = len(self.running)
        if self.waiting and not (self.running and (has_preempted or self.steps_until_admission)):
            self._admit_into(batch)
        if prefill_first and not batch:
            batch = self._catch_up(self.running, 0)
        if len(self.running) == running_before:
            self._count_down(1)
        if batch:
            self._handed_moves = next(iter(batch.values())).moves = self._moves[:]
            self._moves.clear()
            self._count_passes(1)
        return batch

    def lend(self, count: int) -> array[int]:
        """Slots for more rows of the step just planned, or none. The caller frees them, or hands them on."""
        if count > self.index.available_tokens:
            return slot_array()
        self.counts.computed_tokens += count
        slots = self._allocate(count)
        self._handed_moves += self._moves
        self._moves.clear()
        return slots

    def steady_steps(self) -> int:
        """How many steps can follow in which every running sequence decodes, and none need be preempted."""
        running = self.running
        if self.host or self._unpublished or not 0 < len(running) <= self._step_tokens:
            return 0
        if not all(one.is_decoding and not one.splicer for one in running):
            return 0
        most = self.index.available_tokens // len(running)
        return min(most, self.resumption.steady_steps()) if self.resumption else most

    def skip_steps(self, count: int) -> None:
        """For the simulator: give out the slots of that many steady steps. The caller adds their tokens."""
        self.timed_pins.expire(self.clock.now())
        slots = self._allocate(count * len(self.running))
        for number, sequence in enumerate(self.running):
            sequence.slots += slots[number * count : (number + 1) * count]
        self.counts.computed_tokens += len(slots)
        self._count_passes(count)
        self._count_down(count)

    def would_preempt(self) -> bool:
        available = self.index.available_tokens
        return available < self._step_tokens and available < sum(self._share_budget(self.running).values())

    def _count_passes(self, count: int) -> None:
        self.counts.forward_passes += count
        self._output_share = self._admission.fallen(self._output_share, count)

    def _count_down(self, steps: int) -> None:
        """Count these steps, which admitted nobody, towards the next try at admission."""
        left = (self.steps_until_admission - steps) % self._rules.decode_steps
        self.steps_until_admission = left if self.running else 0

    def _kept_for_newcomer(self) -> int:
        """The budget to set aside for a short request, so that it need not wait for a long prompt to end."""
        if not (self.waiting and self._rules.overtake_prefill):
            return 0
        least = LONG_PREFILL_STEPS * self._step_tokens
        if not (long := [one for one in self.running if one.uncomputed > least]):
            return 0
        front = self.waiting.front(self.counts.forward_passes)
        cached = self.cached_length(front)
        is_short = len(front.tokens) - cached <= SHORT_SHARE * self._step_tokens
        if not is_short or any(front.arrival_step <= one.arrival_step for one in long):
            return 0
        # It waits for what it shares with a running prompt, since that is to be computed once.
        own = front.keys[: cached + 1]
        is_apart = all(one.keys[: cached + 1] != own for one in self.running)
        return len(front.tokens) - cached if is_apart else 0

    def _share_budget(self, sequences: Iterable[TokenSequence], kept: int = 0) -> dict[TokenSequence, int]:
        """Those least behind go first, so a long prompt never holds up the ones that are decoding."""
        shares = {}
        budget = self._step_tokens - kept
        behind = {sequence: len(sequence.tokens) - len(sequence.slots) for sequence in sequences}
        for sequence in sorted(behind, key=behind.__getitem__):
            ready = sequence.ready if sequence.splicer else behind[sequence]
            if count := ready if ready < budget else budget:
                shares[sequence] = count
                budget -= count
        return shares

    def _catch_up(self, sequences: Collection[TokenSequence], kept: int) -> ScheduleBatch:
        batch = self._decode([one for one in sequences if one.is_decoding][: self._step_tokens - kept])
        if len(batch) < len(sequences):
            shares = self._share_budget([one for one in sequences if one not in batch], kept + len(batch))
            batch |= {one: self._advance(one, count) for one, count in shares.items()}
        return batch

    def _admit_into(self, batch: ScheduleBatch) -> None:
        budget = self._step_tokens - sum(len(chunk.tokens) for chunk in batch.values())
        admission, most_running = self._admission, self._rules.max_running or math.inf
        if self._rules.refresh_waiting:
            self.waiting.refresh()
        reserved = sum(admission.room(one, self._output_share) for one in self.running) if budget > 0 else 0
        longest = math.inf  # The first always goes in, or a prompt longer than a step never would.
        while budget > 0 and self.waiting and len(self.running) < most_running:
            admitted = (one for one in self._in_line(reserved) if self._admit(one, reserved, longest))
            if not (sequence := next(admitted, None)):
                break
            count = min(sequence.ready, budget) if self._rules.chunked_prefill else sequence.ready
            batch[sequence] = chunk = self._advance(sequence, count)
            budget -= len(chunk.tokens)
            reserved += admission.room(sequence)
            longest = math.inf if self._rules.chunked_prefill else budget

    def _in_line(self, reserved: int) -> Iterable[TokenSequence]:
        """Whom to try next. By default only the queue's front, or a large request could wait for ever."""
        step, admission = self.counts.forward_passes, self._admission
        if not admission.passes_over:
            return [self.waiting.front(step)]
        room = self.index.available_tokens - reserved
        return self.waiting.in_order(step, lambda one, cached: admission.room(one) - cached <= room)

    def _acquire_start(self, sequence: TokenSequence) -> tuple[Node, int]:
        """The node that it can go on from, and how many of its tokens match."""
        keys, index = sequence.keys, self.index
        node = index.acquire(keys, sequence.reusable)
        if sequence.splicer and sequence.splicer.next_start(node.depth) == node.depth > 0:
            # What follows is copied at the start of the next step, and this one needs a row.
            index.release(node)
            node = index.acquire(keys, node.depth - 1)
        matched = node.depth
        if self.resumption and (point := self.resumption.point(node, index.slots_of(node))) < matched:
            index.release(node)
            node = index.acquire(keys, point)
        return node, matched

    def _admit(self, sequence: TokenSequence, reserved: int, longest: float) -> bool:
        """Admit it if it fits and has at most `longest` tokens to compute. Returns whether it did."""
        if (resumption := self.resumption) and not resumption.has_room:
            return False
        node, matched = self._acquire_start(sequence)
        if len(sequence.tokens) - node.depth > longest:
            self.index.release(node)
            return False
        needed = self._admission.room(sequence) - node.depth + reserved
        while needed > (resumption.available_from(node) if resumption else self.index.available_tokens):
            if self.running or not self.timed_pins.give_way():
                self.index.release(node)
                return False
        self.waiting.admit(sequence, self.counts.forward_passes)
        sequence.use.time = self.clock.now()
        sequence.changes.append(sequence.use.time)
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
        if resumption:
            self.counts.uncheckpointed_tokens += 0 if sequence.preemptions else matched - node.depth
            resumption.admit(sequence, [matched, *self.waiting.branches(sequence)])
        self.policies.tell("on_admit", sequence)
        return True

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
            if self.resumption:
                self.resumption.plan(sequence, chunk)
        self.counts.computed_tokens += len(batch)
        return batch

    def _advance(self, sequence: TokenSequence, count: int) -> Chunk:
        count = self.resumption.most(sequence, count) if self.resumption else count
        end = (start := len(sequence.slots)) + count
        sequence.slots += self._allocate(count)
        self.counts.computed_tokens += count
        prefill_end = min(end, max(sequence.prompt_length, sequence.preempted_at))
        self.counts.prefill_tokens += max(prefill_end - start, 0)
        # Outputs are published when the sequence leaves; a node for each of them would only slow the tree.
        when = self._rules.cache_prompts if start < sequence.prompt_length else "finished"
        known = self._publish(sequence) if when == "planned" else 0
        if when == "computed":
            self._unpublished.append(sequence)
        inputs = sequence.take_sampler_inputs(start, end)
        images = sequence.images if start < sequence.prompt_length else ()
        unchanged, sequence.unchanged = sequence.unchanged, end
        chunk = Chunk(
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
        if self.resumption:
            self.resumption.plan(sequence, chunk)
        return chunk

    def _truncate(self, sequence: TokenSequence, length: int) -> None:
        held = sequence.node
        assert held is not None
        self.index.pool.free(sequence.slots[max(length, held.depth) :])
        if length < held.depth:
            sequence.node = self.index.acquire(sequence.keys, length)
            self.index.release(held)
            length = sequence.node.depth
        del sequence.slots[length:]
        sequence.unchanged = min(sequence.unchanged, length)

    def _copy(self, sequence: TokenSequence, kind: MoveKind, source: array[int], shift: int = 0) -> None:
        """Its next positions get the KV of these slots, and are not computed."""
        target = self._allocate(len(source))
        self._moves.append(Move(kind, source, target, shift))
        sequence.slots += target
        sequence.borrowed = sequence.computed

    def _allocate(self, count: int) -> array[int]:
        self._make_room(count * self.index.pool.token_slots)
        return self.index.pool.allocate_tokens(count)

    def _make_room(self, slots: int) -> None:
        if (lacking := slots - self.index.pool.free_tokens) > 0:
            cache = self.resumption.store if self.resumption else self.index
            self.counts.evicted_tokens += cache.evict(lacking)

    def _publish(self, sequence: TokenSequence) -> int:
        """Put the computed tokens in the index, and return how many of them need not be written."""
        assert sequence.node is not None
        keys, held, use = sequence.keys, sequence.node, sequence.use
        use.time = self.clock.now()
        insertion = self.index.insert(held, keys, sequence.slots, hint=sequence.is_hint, use=use)
        sequence.node, known, whole = insertion
        if known > held.depth:  # It takes the index's slots for those.
            sequence.unchanged = min(sequence.unchanged, held.depth)
            sequence.borrowed = max(sequence.borrowed, known)
        if not sequence.is_hint:
            self.index.claim(sequence.node)  # It has paid for these, or computed them itself.
        if sequence.node.depth > known:
            self.waiting.note_cached(sequence, known)
        return whole

    def _leave_cached(self, sequence: TokenSequence) -> None:
        self._publish(sequence)
        if self.resumption:
            self.resumption.finish(sequence)

    def _preempt(self, sequence: TokenSequence) -> None:
        sequence.preemptions += 1
        sequence.preempted_at = sequence.computed
        self.counts.preemptions += 1
        self._leave_cached(sequence)
        self._vacate(sequence)
        self._send_back(sequence)

    def _send_back(self, sequence: TokenSequence) -> None:
        sequence.changes.append(self.clock.now())
        self.waiting.add(sequence)

    def _vacate(self, sequence: TokenSequence) -> None:
        assert sequence.node is not None
        del self.running[sequence]
        self._count_down(0)
        if self.resumption:
            self.resumption.vacate(sequence)
        self._free_rows.append(sequence.table_row)
        self.index.pool.free(sequence.slots[sequence.node.depth :])
        self.index.release(sequence.node)
        sequence.node, sequence.slots = None, slot_array()
