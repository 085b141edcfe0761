"""Hands out the KV pool's slots, one token each. The tensors behind them belong to the model runner."""

from __future__ import annotations

from array import array
from collections.abc import Iterable


def slot_array(slots: Iterable[int] = ()) -> array[int]:
    """Slots are kept as C integers, so that a kernel can read them without a conversion."""
    return array("i", slots)


class SlotPool:
    token_slots = 1
    """How many slots a new token takes."""
    audits = True
    """Whether to catch a slot that is freed twice. The simulator spares its large pools that."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._taken = bytearray(capacity)
        # Returned slots go out again before fresh ones, so memory that is never needed is never touched.
        self._returned = slot_array()
        self._next_fresh = 0

    @property
    def free_tokens(self) -> int:
        return len(self._returned) + self.capacity - self._next_fresh

    @property
    def reclaimable(self) -> int:
        """Slots that can be freed though no node is evicted."""
        return 0

    def allocate_tokens(self, count: int) -> array[int]:
        return self.allocate(count)

    def allocate(self, count: int) -> array[int]:
        if count > self.free_tokens:
            raise RuntimeError(f"{count} slots were asked for, and {self.free_tokens} are free")
        reused_from = max(0, len(self._returned) - count)
        slots = self._returned[reused_from:]
        del self._returned[reused_from:]
        fresh = count - len(slots)
        slots.extend(range(self._next_fresh, self._next_fresh + fresh))
        self._next_fresh += fresh
        taken = self._taken
        for slot in slots if self.audits else ():
            taken[slot] = True
        return slots

    def free(self, slots: array[int]) -> None:
        taken = self._taken
        for slot in slots if self.audits else ():
            if not taken[slot]:
                raise RuntimeError(f"slot {slot} was freed twice")
            taken[slot] = False
        self._returned += slots
        if self.free_tokens == self.capacity:  # Start in order again: every cold run gets the same layout.
            self._returned, self._next_fresh = slot_array(), 0

    def merge(self, own: array[int], cached: array[int]) -> int:
        """Free a sequence's own slots, as it takes the cached ones. Returns their earlier `count_whole`."""
        self.free(own)
        return len(cached)

    def count_whole(self, slots: array[int]) -> int:
        """How many of these, from the first on, have the keys of all layers."""
        return len(slots)
