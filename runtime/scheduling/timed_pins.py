"""Prefixes that a policy keeps cached for a while, though no sequence is using them."""

from collections.abc import Hashable

from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.node import Node


class TimedPins:
    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._held: dict[Hashable, tuple[Node, float]] = {}

    def add(self, name: Hashable, node: Node, until: float) -> None:
        keys = node.prefix()  # By its keys, since the node may have been evicted.
        node = self._index.acquire(keys, len(keys))
        self.release(name)
        self._held[name] = node, until

    def release(self, name: Hashable) -> None:
        if name in self._held:
            self._index.release(self._held.pop(name)[0])

    def expire(self, now: float) -> None:
        for name in [name for name, (_, until) in self._held.items() if until <= now]:
            self.release(name)

    def give_way(self) -> bool:
        """Release the newest, whose program will be away the longest yet. Returns whether there was one."""
        if not self._held:
            return False
        self.release(next(reversed(self._held)))
        return True
