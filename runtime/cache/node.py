"""A run of cached tokens."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sglang_repro.protocol import Origin


@dataclass(eq=False, slots=True)
class Use:
    """What nodes remember of the sequence that used them last. They all share the one object."""

    origin: Origin = field(default_factory=Origin)
    time: float = 0.0
    """On the engine's clock."""
    policy_state: Any = None
    """The eviction policy's own."""

    @property
    def priority(self) -> int:
        return self.origin.priority


@dataclass(eq=False, repr=False, slots=True)
class Node:
    keys: list[int]
    """Opaque 64-bit integers: token ids, or anything else that stands for one position's content."""
    slots: array[int]
    parent: Node | None
    depth: int
    """The length of the prefix that ends with this node."""
    created_at: int
    """Like `used_at`, in ticks of the index, which advance with every insert and hit."""
    used_at: int
    hits: int = 0
    policy_state: Any = None
    """The eviction policy's own. When a node splits, both parts have it."""
    unclaimed: bool = False
    """A hint computed it, and no call has been charged for it yet."""
    is_proven: bool = False
    """Finite logits have come from it, so its KV is finite."""
    pins: int = 0
    """Running sequences whose prefix passes through this node."""
    children: dict[Hashable, Node] = field(default_factory=dict)
    last_use: Use = field(default_factory=Use)

    def prefix(self) -> list[int]:
        """Every key from the root to this node's end."""
        keys: list[int] = []
        for node in reversed(list(self.lineage())):
            keys += node.keys
        return keys

    def lineage(self, above: Node | None = None) -> Iterator[Node]:
        """This node and its ancestors, stopping short of `above` or the root."""
        node = self
        while node is not above and node.parent is not None:
            yield node
            node = node.parent
