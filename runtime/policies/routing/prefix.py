"""Chooses a replica for each call: the one that holds its prefix, unless that one is too busy."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from sglang_repro.protocol import Origin, common_prefix_length
from sglang_repro.runtime.policies.base import RouterPolicy

# Finding this many tokens cached is worth one more call in the queue, up to a limit. Past that limit a
# popular prefix is computed on a second replica too.
TOKENS_PER_CALL, MOST_IMBALANCE = 24, 12
# Evictions are applied when the router is idle, or else once this many have been reported.
MOST_STALE = 256


@dataclass(slots=True, eq=False)
class _Node:
    keys: list[int]
    holders: set[int]
    """A subset of its parent's."""
    children: dict[int, _Node] = field(default_factory=dict)


class MetaTree:
    """The paper's name for a radix tree of which replica holds which prefix."""

    def __init__(self) -> None:
        self.root = _Node([], set())

    def matches(self, keys: list[int]) -> dict[int, int]:
        """How many of the keys each replica holds, for those that hold any."""
        lengths: dict[int, int] = {}
        node, depth = self.root, 0
        while depth < len(keys) and (child := node.children.get(keys[depth])):
            shared = common_prefix_length(child.keys, keys[depth : depth + len(child.keys)])
            node, depth = child, depth + shared
            lengths |= dict.fromkeys(child.holders, depth)
            if shared < len(child.keys):
                break
        return lengths

    def add(self, keys: list[int], replica: int) -> None:
        node, depth = self.root, 0
        while depth < len(keys):
            child = node.children.setdefault(keys[depth], _Node(keys[depth:], set()))
            _split(child, common_prefix_length(child.keys, keys[depth : depth + len(child.keys)]))
            child.holders.add(replica)
            node, depth = child, depth + len(child.keys)

    def forget(self, keys: list[int], replica: int) -> None:
        """The replica no longer holds the last of these keys, nor anything after it."""
        node, depth = self.root, 0
        while child := node.children.get(keys[depth]):
            shared = common_prefix_length(child.keys, keys[depth : depth + len(child.keys)])
            if depth + shared == len(keys):
                if shared > 1:
                    _split(child, shared - 1)
                    node = child
                _drop(node, [keys[-1]], replica)
            if depth + shared == len(keys) or shared < len(child.keys):
                return
            node, depth = child, depth + shared

    def forget_all(self, replica: int) -> None:
        _drop(self.root, list(self.root.children), replica)


def _split(node: _Node, length: int) -> None:
    if length < len(node.keys):
        lower = _Node(node.keys[length:], set(node.holders), node.children)
        node.keys, node.children = node.keys[:length], {lower.keys[0]: lower}


def _drop(parent: _Node, labels: list[int], replica: int) -> None:
    places = [(parent, label) for label in labels]
    while places:
        parent, label = places.pop()
        node = parent.children[label]
        if node.holders == {replica}:
            del parent.children[label]
        elif replica in node.holders:
            node.holders.remove(replica)
            places += [(node, below) for below in node.children]


class PrefixRouter(RouterPolicy):
    """The paper's. A prompt counts as held from when it is sent, so calls that arrive together stay so."""

    def __init__(self, replicas: int) -> None:
        super().__init__(replicas)
        self.tree = MetaTree()
        self._evictions: deque[tuple[list[int], int]] = deque()

    def finish(self, replica: int, computed: list[int], evicted: Iterable[list[int]]) -> None:
        if replica not in self.in_flight:
            return
        super().finish(replica, computed, evicted)
        self.tree.add(computed, replica)
        self._evictions.extend((keys, replica) for keys in evicted)
        if len(self._evictions) >= MOST_STALE or not any(self.in_flight.values()):
            while self._evictions:
                self.tree.forget(*self._evictions.popleft())

    def lose(self, replica: int) -> None:
        super().lose(replica)
        self.tree.forget_all(replica)

    def flush(self) -> None:
        self.tree, self._evictions = MetaTree(), deque()

    def choose(self, keys: list[int], origin: Origin) -> int:
        held = self.tree.matches(keys)
        most = max(held.values(), default=0)

        def cost(replica: int) -> tuple[int, int]:
            missing = (most - held.get(replica, 0)) // TOKENS_PER_CALL
            return self.in_flight[replica] + min(missing, MOST_IMBALANCE), self.last_used[replica]

        replica = min(self.in_flight, key=cost)
        self.tree.add(keys, replica)
        return replica
