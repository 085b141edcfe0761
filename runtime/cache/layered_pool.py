"""Pools that hold more than one slot a token: recurrent states, and the keys of window layers."""

from __future__ import annotations

from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable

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
        return None

    def let_go(self, slots: array[int], *, pinned: bool) -> None:
        return None

    def shed(self, count: int) -> int:
        """Free about that many spare slots. Returns how many."""
        return 0


class WindowPool(CheckpointPool):
    """A token's window layers have further slots, its places, which can be freed while it keeps its own.

    A running sequence pins the places within its window, and a checkpoint holds those before it. The rest are
    spare.
    """

    def __init__(self, tokens: int, token_slots: int, window: int) -> None:
        super().__init__(tokens * token_slots)
        self.token_slots, self._reach = token_slots, window - 1
        self._places: dict[int, array[int]] = {}
        self._pins: Counter[int] = Counter()
        self._kept: Counter[int] = Counter()
        self._spare: OrderedDict[int, None] = OrderedDict()

    @property
    def reclaimable(self) -> int:
        return self.checkpoint_slots + (len(self._places) - len(self._pins)) * (self.token_slots - 1)

    def window_start(self, position: int) -> int:
        return max(position - self._reach, 0)

    def allocate_tokens(self, count: int) -> array[int]:
        """They come pinned."""
        slots, each = self.allocate(count), self.token_slots - 1
        places = self.allocate(count * each)
        self._places.update((slot, places[at * each : (at + 1) * each]) for at, slot in enumerate(slots))
        self._pins.update(slots)
        if slots:
            self.on_placed(slots[:], places)
        return slots

    def free(self, slots: array[int]) -> None:
        freed = slots[:]
        for slot in filter(self._places.__contains__, slots):
            freed += self._places.pop(slot)
            self._pins.pop(slot, None)
            self._spare.pop(slot, None)
        super().free(freed)

    def count_whole(self, slots: array[int]) -> int:
        return next((at for at, slot in enumerate(slots) if slot not in self._places), len(slots))

    def merge(self, own: array[int], cached: array[int]) -> int:
        whole, filled, places = self.count_whole(cached), slot_array(), slot_array()
        for mine, slot in zip(own, cached, strict=True):
            if mine in self._places and slot not in self._places:
                self._places[slot], self._spare[slot] = self._places.pop(mine), None
                filled.append(slot)
                places += self._places[slot]
            self._spare.pop(mine, None)
            if self._pins.pop(mine, 0):
                self._pins[slot] += 1
                self._spare.pop(slot, None)
        if filled:
            self.on_placed(filled, places)
        self.free(own)
        return whole

    def resume_point(self, slots: array[int], page: int) -> int:
        end = at = len(slots) // page * page
        while at > 0 and end - at < self._reach:
            at -= 1
            if slots[at] not in self._places:
                end = at = at // page * page
        return end

    def pin_cost(self, slots: array[int]) -> int:
        return (len(slots) - sum(map(self._pins.__contains__, slots))) * (self.token_slots - 1)

    def hold(self, slots: array[int], *, pinned: bool) -> None:
        (self._pins if pinned else self._kept).update(slots)
        for slot in slots:
            self._spare.pop(slot, None)

    def let_go(self, slots: array[int], *, pinned: bool) -> None:
        counts, others = (self._pins, self._kept) if pinned else (self._kept, self._pins)
        for slot in slots:
            if (left := counts.pop(slot) - 1) > 0:
                counts[slot] = left
            elif slot not in others:
                self._spare[slot] = None

    def shed(self, count: int) -> int:
        freed = slot_array()
        while len(freed) < count and self._spare:
            freed += self._places.pop(self._spare.popitem(last=False)[0])
        super().free(freed)
        return len(freed)
