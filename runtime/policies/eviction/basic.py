"""LRU, which is the paper's rule, and the two others of the textbooks."""

from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.policies.base import EvictionPolicy


class LeastRecentlyUsed(EvictionPolicy):
    def priority(self, node: Node) -> int:
        return node.used_at


class LeastFrequentlyUsed(EvictionPolicy):
    def priority(self, node: Node) -> tuple[int, int]:
        return node.hits, node.used_at


class FirstInFirstOut(EvictionPolicy):
    def priority(self, node: Node) -> int:
        return node.created_at
