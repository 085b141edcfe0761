"""Which cached leaf goes first when the pool is full."""

from typing import Any, Protocol, runtime_checkable

from sglang_repro.runtime.cache.node import Node


@runtime_checkable
class EvictionPolicy(Protocol):
    """Subclass this to inherit hooks that do nothing. All methods run on the engine's thread."""

    def priority(self, node: Node) -> Any:
        """The lowest is evicted first. Asked each time that a node becomes a leaf which nobody uses."""
        raise NotImplementedError(f"{type(self).__name__} must define priority(node)")

    def on_insert(self, node: Node) -> None:
        return None

    def on_hit(self, node: Node) -> None:
        return None

    def on_evict(self, node: Node) -> None:
        return None


class LeastRecentlyUsed(EvictionPolicy):
    def priority(self, node: Node) -> int:
        return node.used_at


class LeastFrequentlyUsed(EvictionPolicy):
    def priority(self, node: Node) -> tuple[int, int]:
        return node.hits, node.used_at


class FirstInFirstOut(EvictionPolicy):
    def priority(self, node: Node) -> int:
        return node.created_at
