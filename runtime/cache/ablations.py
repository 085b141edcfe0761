"""The indexes that the radix tree is measured against."""

from sglang_repro.runtime.cache.index import EvictionOrder, PrefixIndex
from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.cache.pool import SlotPool
from sglang_repro.runtime.cache.radix import RadixTree


class BlockTable(PrefixIndex):
    """Hash look-ups of fixed blocks, each under the block before it. Only whole blocks are shared."""

    granularity = 32

    def _locate(self, start: Node, keys: list[int], limit: int) -> Node:
        node = start
        for position in self._piece_starts(start.depth, limit):
            block = node.children.get(self._label(keys, position))
            if block is None:
                break
            node = block
        return node

    def _piece_starts(self, begin: int, end: int) -> range:
        return range(begin, end - self.granularity + 1, self.granularity)


class ShallowTree(RadixTree):
    """Shares only the first `depth` tokens of a sequence, which turns the hit rate down at will."""

    def __init__(self, pool: SlotPool, policy: EvictionOrder, page_size: int | None, *, depth: int) -> None:
        super().__init__(pool, policy, page_size)
        self._depth = depth

    def _piece_starts(self, begin: int, end: int) -> range:
        return super()._piece_starts(begin, min(end, self._depth))


class RunningTree(RadixTree):
    """Only sequences that run at the same time share, as the `n` samples of one request do in vLLM."""

    def release(self, held: Node) -> None:
        super().release(held)
        self.evict(self.evictable_tokens)


class NoCache(PrefixIndex):
    """Keeps nothing: every slot stays its sequence's own, and is freed with it."""

    def _locate(self, start: Node, keys: list[int], limit: int) -> Node:
        return start

    def _piece_starts(self, begin: int, end: int) -> range:
        return range(0)
