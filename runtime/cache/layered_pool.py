"""Pools that hold more than one slot a token: recurrent states, and the keys of window layers."""

from __future__ import annotations

from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import chain, compress, filterfalse

from sglang_repro.runtime.cache.pool import SlotPool, slot_array


class CheckpointPool(SlotPool):
    """Some of its slots hold recurrent states. Its windows are empty."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.checkpoint_slots = 0
        self.on_placed: Callable[[array[int], array[int]], None] = lambda slots, places: None

    @property
    def reclaimable(self) -> int:
        return self.checkpoint_slots

    def window_start(self, position: int) -> int:
        """The first position whose keys the window layers read at this one."""
        return position

    def resume_point(self, slots: array[int], page: int) -> int:
        """The longest start of these, in whole pages, that has all of the window before its end."""
        return len(slots) // page * page

    def pin_cost(self, slots: array[int]) -> int:
        """By how many slots pinning these would lessen `reclaimable`."""
        return 0

    def hold(self, slots: array[int], *, pinned: bool) -> None:
        """Keep these slots' window keys: `pinned` for a running sequence, and else for a checkpoint."""

    def let_go(self, slots: array[int], *, pinned: bool) -> None:
        """Undo `hold`."""

    def shed(self, count: int) -> int:
        """Free about that many spare slots. Returns how many."""
        return 0


class _Holders:
    """How many hold each slot. Most have one holder, and those cost no turn of a Python loop."""

    def __init__(self) -> None:
        self.slots: set[int] = set()
        self._further: Counter[int] = Counter()

    def add(self, slots: array[int]) -> None:
        self._further.update(self.slots.intersection(slots))
        self.slots.update(slots)

    def remove(self, slots: array[int]) -> None:
        shared = self._further.keys() & slots
        self.slots.difference_update(filterfalse(shared.__contains__, slots) if shared else slots)
        for slot in shared:
            if left := self._further.pop(slot) - 1:
                self._further[slot] = left


class WindowPool(CheckpointPool):
    """A token's window layers have further slots, its places, which can be freed while it keeps its own.

    A running sequence pins the places within its window, and a checkpoint holds those before it. The rest are
    spare.
    """

    def __init__(self, tokens: int, token_slots: int, window: int) -> None:
        super().__init__(tokens * token_slots)
        self.token_slots, self._reach = token_slots, window - 1
        self._places = [slot_array([0]) * self.capacity for _ in range(token_slots - 1)]
        """For each group of window layers, by slot."""
        self._is_placed, self._placed = bytearray(self.capacity), 0
        self._pins, self._kept = _Holders(), _Holders()
        self._let_go: deque[array[int]] = deque()
        """All the spare slots are among these, the oldest first."""
        self._let_go_count = 0

    @property
    def reclaimable(self) -> int:
        return self.checkpoint_slots + (self._placed - len(self._pins.slots)) * len(self._places)

    def window_start(self, position: int) -> int:
        return max(position - self._reach, 0)

    def allocate_tokens(self, count: int) -> array[int]:
        """The new slots come with their places, which are pinned."""
        slots = self.allocate(count)
        self._place(slots[:], self.allocate(count * len(self._places)))
        self._pins.slots.update(slots)
        return slots

    def free(self, slots: array[int]) -> None:
        self._pins.slots.difference_update(slots)
        super().free(slots + self._unplace(self._with_places(slots)))

    def count_whole(self, slots: array[int]) -> int:
        return (self._flags(slots) + b"\0").index(0)

    def merge(self, own: array[int], cached: array[int]) -> int:
        whole, is_placed = self.count_whole(cached), self._is_placed
        if whole < len(cached):
            fills = [is_placed[mine] > is_placed[slot] for mine, slot in zip(own, cached, strict=True)]
            filled = slot_array(compress(cached, fills))
            self._place(filled, self._unplace(slot_array(compress(own, fills))))
            self._offer(filled)
        self._pins.add(slot_array(compress(cached, map(self._pins.slots.__contains__, own))))
        self.free(own)
        return whole

    def resume_point(self, slots: array[int], page: int) -> int:
        end = len(slots) // page * page
        while (gap := self._flags(slots[(start := self.window_start(end)) : end]).find(0)) >= 0:
            end = (start + gap) // page * page
        return end

    def pin_cost(self, slots: array[int]) -> int:
        return (len(slots) - len(self._pins.slots.intersection(slots))) * len(self._places)

    def hold(self, slots: array[int], *, pinned: bool) -> None:
        (self._pins if pinned else self._kept).add(slots)

    def let_go(self, slots: array[int], *, pinned: bool) -> None:
        (self._pins if pinned else self._kept).remove(slots)
        self._offer(slots)

    def shed(self, count: int) -> int:
        freed = slot_array()
        while len(freed) < count and self._let_go:
            slots = self._let_go.popleft()
            self._let_go_count -= len(slots)
            freed += self._unplace(self._with_places(self._unheld(slots)))
        super().free(freed)
        return len(freed)

    def _offer(self, slots: array[int]) -> None:
        if self._let_go_count > 2 * self.capacity:  # With room to spare, the same ones come again and again.
            slots = slot_array(dict.fromkeys(chain(*self._let_go, slots)))
            self._let_go, self._let_go_count = deque(), 0
        if slots:
            self._let_go.append(slots)
            self._let_go_count += len(slots)

    def _unheld(self, slots: array[int]) -> array[int]:
        unpinned = filterfalse(self._pins.slots.__contains__, slots)
        return slot_array(filterfalse(self._kept.slots.__contains__, unpinned))

    def _flags(self, slots: Iterable[int]) -> bytes:
        is_placed = self._is_placed
        return bytes([is_placed[slot] for slot in slots])

    def _with_places(self, slots: array[int]) -> array[int]:
        return slot_array(compress(slots, self._flags(slots)))

    def _place(self, slots: array[int], places: array[int]) -> None:
        """`places` lists the first group's place for every slot, then the second group's, and so on."""
        is_placed, rest = self._is_placed, iter(places)
        for group in self._places:
            for slot, place in zip(slots, rest, strict=False):
                group[slot] = place
        for slot in slots:
            is_placed[slot] = True
        self._placed += len(slots)
        if slots:
            self.on_placed(slots, places)

    def _unplace(self, slots: array[int]) -> array[int]:
        is_placed = self._is_placed
        for slot in slots:
            is_placed[slot] = False
        self._placed -= len(slots)
        return slot_array([group[slot] for group in self._places for slot in slots])
