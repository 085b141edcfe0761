"""Segmented LRU (Karedla, Love and Wherry, 1994): a scan cannot flush what has been used twice."""

from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.policies.base import EvictionPolicy


class SegmentedLru(EvictionPolicy):
    """A node starts on probation, and a hit protects it. When the protected segment outgrows its share of
    the pool, its least recently used node goes back on probation, as the most recent there.
    """

    def __init__(self, protected_share: float = 0.8) -> None:
        if not 0 <= protected_share <= 1:
            raise ValueError(f"protected_share must be from 0 to 1, not {protected_share}")
        self._share = protected_share

    def on_reset(self) -> None:
        self._protected: dict[Node, int] = {}  # With their lengths, least recent first.
        self._tokens = 0

    def on_hit(self, node: Node) -> None:
        if node not in self._protected:  # It may have been split off one that is.
            for child in filter(self._protected.__contains__, node.children.values()):
                self._tokens -= self._protected[child] - len(child.keys)
                self._protected[child] = len(child.keys)
        self._tokens += len(node.keys) - self._protected.pop(node, 0)
        self._protected[node] = len(node.keys)
        while self._tokens > self._share * self.pool_tokens():
            oldest = next(iter(self._protected))
            self._tokens -= self._protected.pop(oldest)
            oldest.policy_state = node.used_at
            self.rerank(oldest)

    def on_evict(self, node: Node) -> None:
        self._tokens -= self._protected.pop(node, 0)

    def priority(self, node: Node) -> tuple[bool, int]:
        return node in self._protected, max(node.used_at, node.policy_state or 0)
