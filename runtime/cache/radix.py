"""RadixAttention's tree: edges of any length, split wherever two sequences part."""

from dataclasses import replace

from sglang_repro.protocol import common_prefix_length
from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.node import Node


class RadixTree(PrefixIndex):
    def match_length(self, keys: list[int], limit: int) -> int:
        return self._walk(self.root, keys, limit)[1]

    def continuation(self, held: Node, keys: list[int], count: int) -> list[int]:
        node, matched = self._walk(held, keys, len(keys))
        if matched < len(keys):
            return []
        following = node.keys[len(node.keys) - (node.depth - matched) :][:count]
        while len(following) < count and node.children:
            node = max(node.children.values(), key=lambda child: child.used_at)
            following += node.keys[: count - len(following)]
        return following

    def _locate(self, start: Node, keys: list[int], limit: int) -> Node:
        node, matched = self._walk(start, keys, limit)
        return node if matched == node.depth else self._split(node, matched)

    def _piece_starts(self, begin: int, end: int) -> range:
        end -= end % self.granularity
        return range(begin, end, max(1, end - begin))

    def _walk(self, node: Node, keys: list[int], limit: int) -> tuple[Node, int]:
        """The last node that the keys enter, and how many of them match."""
        matched, limit = node.depth, limit - limit % self.granularity
        while matched == node.depth < limit and (child := node.children.get(self._label(keys, matched))):
            matched += common_prefix_length(child.keys, keys[matched : min(child.depth, limit)])
            node = child
        return node, matched - matched % self.granularity

    def _split(self, node: Node, depth: int) -> Node:
        """Give the part above `depth` a node of its own, so that whoever holds `node` still holds its end."""
        cut = len(node.keys) - (node.depth - depth)
        upper = replace(node, keys=node.keys[:cut], slots=node.slots[:cut], depth=depth, children={})
        node.keys, node.slots, node.parent = node.keys[cut:], node.slots[cut:], upper
        self._attach(upper)
        self._attach(node)
        return upper
