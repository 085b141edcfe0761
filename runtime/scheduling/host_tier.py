"""A second cache in host memory, to which evicted KV moves, and from which it comes back."""

from __future__ import annotations

from array import array
from collections.abc import Callable

from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.scheduling.schedule_batch import Move
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class HostTier:
    """Its index has whole prefixes, so it repeats some of the pool's KV."""

    def __init__(self, index: PrefixIndex) -> None:
        self.index = index
        self._restored: dict[TokenSequence, int] = {}

    def offload(self, leaf: Node, pool_index: PrefixIndex) -> list[Move]:
        """Take in a leaf that the pool is about to evict."""
        if leaf.unclaimed:  # Else a hint's work would come back as a hit.
            return []
        host, keys = self.index, leaf.prefix()
        node = host.acquire(keys, len(keys))
        host.evict(len(keys) - node.depth - host.pool.free_tokens)
        source = pool_index.slots_of(leaf)[node.depth :][: host.pool.free_tokens]
        target = host.pool.allocate(len(source))
        host.release(host.insert(node, keys, host.slots_of(node) + target).node)
        return [Move("to_host", source, target)] if source else []

    def restore(self, sequence: TokenSequence, copy: Callable[[array[int]], None]) -> None:
        """Copy back what this tier holds of a sequence's next tokens. Admission has reserved the room."""
        node = self.index.acquire(sequence.keys, sequence.reusable)
        if source := self.index.slots_of(node)[sequence.computed :]:
            self.index.record_hit(node)
            copy(source)
            if not (sequence.is_hint or sequence.preemptions):
                self._restored[sequence] = len(source)
        self.index.release(node)

    def take_hits(self, sequence: TokenSequence) -> int:
        """How many of a finished sequence's cached tokens came from this tier."""
        return min(self._restored.pop(sequence, 0), sequence.cached_tokens)
