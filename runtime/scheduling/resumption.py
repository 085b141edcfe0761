"""What a scheduler does for a model that cannot go on from just any cached prefix.

A recurrent state cannot be cut back, and a window's old keys may be gone. So a match has two lengths: the
tokens that are equal, and the point from which the model can go on. What lies between is computed again.

A running sequence has a state slot. A checkpoint within a chunk takes another for that one step, and is
copied into the KV pool before the next.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from sglang_repro.inputs.layer_cache import UNBOUNDED, PoolLayout
from sglang_repro.runtime.cache.checkpoints import CheckpointStore
from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.layered_pool import CheckpointPool
from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.scheduling.schedule_batch import NO_STATE, Chunk, Move, StateRun
from sglang_repro.runtime.scheduling.sequence import TokenSequence

# A decoding sequence lets go of the keys behind its window once they are this share of it.
WINDOW_SLACK = 1 / 16
# A chunk has all its keys for a step, so one longer than a window may take only this share of the pool.
CHUNK_SHARE = 1 / 32


class CheckpointRule(Protocol):
    def positions(self, sequence: TokenSequence, branches: list[int]) -> Iterable[int]: ...

    def at_end(self, sequence: TokenSequence) -> bool: ...


@dataclass(slots=True)
class _Running:
    state_slot: int
    due: list[int]
    """Where it is still to leave checkpoints, in order."""
    resumed: Node
    read: int = NO_STATE
    """The state slot that its next chunk starts from."""
    window_from: int = 0
    """It has pinned the window layers' keys from this position on."""
    staged: dict[int, int] = field(default_factory=dict)
    """By position, the state slots in which the last step planned leaves its checkpoints."""


class Resumption:
    def __init__(
        self,
        index: PrefixIndex,
        layout: PoolLayout,
        rule: CheckpointRule,
        state_slots: int,
        *,
        moves: list[Move],
        publish: Callable[[TokenSequence], object],
        make_room: Callable[[int], None],
    ) -> None:
        assert isinstance(index.pool, CheckpointPool)
        self.store = CheckpointStore(index, index.pool)
        self._index, self._pool, self._rule = index, index.pool, rule
        self._moves, self._publish, self._make_room = moves, publish, make_room
        self._state_size, self._slack = layout.checkpoint_slots, layout.window * WINDOW_SLACK
        share = int(CHUNK_SHARE * index.pool.capacity / layout.token_slots)
        self._longest_chunk = max(share, layout.window) if layout.window else UNBOUNDED
        self._free_states = list(reversed(range(state_slots)))
        self._running: dict[TokenSequence, _Running] = {}
        self._pool.on_placed = lambda slots, places: moves.append(Move("place_windows", slots, places))

    @property
    def has_room(self) -> bool:
        return bool(self._free_states) or not self._state_size

    def point(self, node: Node, slots: array[int]) -> int:
        """How far along these slots, which pass through this node, the model can go on from."""
        if not self._state_size:
            return self._pool.resume_point(slots, self._index.granularity)
        kept = next((one.depth for one in node.lineage() if one in self.store.kept), 0)
        return max([kept, *self._staged_along(slots)])

    def available_from(self, node: Node) -> int:
        """The tokens that there is room for, once a sequence has pinned the window before this node's end."""
        window = self._index.slots_of(node)[self._pool.window_start(node.depth) :]
        return (self._index.available_slots - self._pool.pin_cost(window)) // self._pool.token_slots

    def admit(self, sequence: TokenSequence, branches: list[int]) -> None:
        """Start tracking a sequence whose computed tokens end at a `point`."""
        assert sequence.node is not None
        page, start = self._index.granularity, sequence.computed
        wanted = {at // page * page for at in self._rule.positions(sequence, branches)}
        if self._state_size:
            slot, due = self._free_states.pop(), [at for at in wanted if at > start]
        else:
            slot, due = NO_STATE, [at for at in wanted if at >= max(start, 1)]
        self._running[sequence] = _Running(slot, sorted(due), sequence.node)
        self._resume(sequence)
        self.store.touch(sequence.node)
        if sequence.node in self.store.kept:
            self.store.kept[sequence.node].hits += 1

    def most(self, sequence: TokenSequence, count: int) -> int:
        """A chunk ends at the first of its checkpoints for which there is no state slot to spare."""
        due, spare = self._running[sequence].due, len(self._free_states)
        count = min(count, self._longest_chunk)
        return min(count, due[spare] - sequence.computed) if self._state_size and spare < len(due) else count

    def plan(self, sequence: TokenSequence, chunk: Chunk) -> None:
        if not self._state_size:
            return
        own, end, runs = self._running[sequence], chunk.end, []
        for at in _take_up_to(own.due, end):
            own.staged[at] = self._free_states.pop() if at < end else own.state_slot
        for at, write in (own.staged | {end: own.state_slot}).items():
            runs.append(StateRun(at, own.read, write))
            own.read = write
        chunk.state_runs = runs

    def settle(self) -> None:
        """Between steps: keep the checkpoints that have been reached, and move the windows on."""
        for sequence, own in self._running.items():
            if own.staged or (own.due and own.due[0] <= len(sequence.slots)):
                self._keep_reached(sequence)
            if (start := self._pool.window_start(len(sequence.slots))) > own.window_from + self._slack:
                self._pool.let_go(sequence.slots[own.window_from : start], pinned=True)
                own.window_from = start

    def steady_steps(self) -> int:
        """How many decoding steps can run before a checkpoint must be taken or stored."""
        if any(own.staged for own in self._running.values()):
            return 0
        left = (own.due[0] - one.computed - 1 for one, own in self._running.items() if own.due)
        return max(min(left, default=UNBOUNDED), 0)

    def rewind(self, sequence: TokenSequence, length: int, truncate: Callable[[int], None]) -> None:
        """Its slots past `length` are void, and it goes back to the last `point` before them."""
        self._pool.let_go(sequence.slots[self._running[sequence].window_from :], pinned=True)
        truncate(length)
        self._keep_reached(sequence)
        assert sequence.node is not None
        truncate(self.point(sequence.node, sequence.slots))
        self._resume(sequence)

    def finish(self, sequence: TokenSequence) -> None:
        """It is about to leave, and has been published."""
        own = self._running[sequence]
        self._keep_reached(sequence)
        if self._rule.at_end(sequence) and sequence.node:
            for node in reversed([one for one in sequence.node.lineage() if one.depth > own.resumed.depth]):
                self.store.touch(node)
            self.store.supersede(own.resumed, sequence.node)
            end = sequence.computed if self._state_size else sequence.node.depth
            self._keep(sequence, end, own.state_slot)

    def distrust(self, sequence: TokenSequence) -> None:
        """Any of the checkpoints on its way may be what is not finite."""
        assert sequence.node is not None
        self._keep_reached(sequence)
        for node in sequence.node.lineage():
            self.store.drop(node)

    def vacate(self, sequence: TokenSequence) -> None:
        own = self._running.pop(sequence)
        self._pool.let_go(sequence.slots[own.window_from :], pinned=True)
        if self._state_size:
            self._free_states.append(own.state_slot)

    def _staged_along(self, slots: array[int]) -> dict[int, int]:
        """The checkpoints that the step being planned leaves along these slots. Its later chunks use them."""
        return {
            at: state_slot
            for other, own in self._running.items()
            for at, state_slot in own.staged.items()
            if at <= len(slots) and other.slots[at - 1] == slots[at - 1]
        }

    def _resume(self, sequence: TokenSequence) -> None:
        own, start = self._running[sequence], sequence.computed
        own.window_from = self._pool.window_start(start)
        self._pool.hold(sequence.slots[own.window_from :], pinned=True)
        own.read = self._staged_along(sequence.slots).get(start, NO_STATE)
        if self._state_size and start and own.read == NO_STATE:
            assert sequence.node is not None
            own.read = own.state_slot
            self._moves.append(
                Move("load_state", self.store.kept[sequence.node].state, slot_array([own.read]))
            )

    def _keep_reached(self, sequence: TokenSequence) -> None:
        own = self._running[sequence]
        reached = own.staged or dict.fromkeys(_take_up_to(own.due, sequence.computed), NO_STATE)
        own.staged = {}
        for at, state_slot in reached.items():
            self._keep(sequence, at, state_slot)
            if state_slot != own.state_slot:
                self._free_states.append(state_slot)

    def _keep(self, sequence: TokenSequence, position: int, state_slot: int) -> None:
        """Store a checkpoint, unless the index can have no node there or running sequences leave no room."""
        assert sequence.node is not None
        if not 0 < position <= sequence.computed:
            return
        if position > sequence.node.depth:
            self._publish(sequence)
        node = self._index.acquire(sequence.keys, position)
        window = sequence.slots[self._pool.window_start(position) : position]
        is_new = node.depth == position and node not in self.store.kept
        if is_new and self.store.has_room(node, self._state_size):
            self._make_room(self._state_size)
            if self._pool.count_whole(window) == len(window):
                self.store.add(node, state := self._pool.allocate(self._state_size), window)
                if state:
                    self._moves.append(Move("save_state", slot_array([state_slot]), state))
        self.store.touch(node)
        self._index.release(node)


def _take_up_to(positions: list[int], last: int) -> list[int]:
    taken = positions[: bisect_right(positions, last)]
    del positions[: len(taken)]
    return taken
