"""What a router believes that its replicas have cached, and which of that their calls are using."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from sglang_repro.protocol import common_prefix_length


class Hold(NamedTuple):
    """What the router knows of one replica's copy of one node."""

    pins: int = 0
    """Its calls in flight whose prompt passes through the node."""
    used_at: float = -math.inf


@dataclass(slots=True, eq=False)
class _Node:
    keys: list[int]
    holds: dict[int, Hold]
    """Their replicas are a subset of its parent's."""
    children: dict[int, _Node] = field(default_factory=dict)


class Match(NamedTuple):
    length: int = 0
    used_at: float = -math.inf
    """When the end of the match was last used."""
    pinned_length: int = 0
    pins: int = 0
    """How many calls use all of the pinned part."""


class MetaTree:
    """The paper's name for a radix tree of which replica holds which prefix."""

    def __init__(self) -> None:
        self.root = _Node([], {})
        self.pinned_tokens: Counter[int] = Counter()

    def matches(self, keys: list[int]) -> dict[int, Match]:
        """For the replicas that hold any of the keys."""
        found: dict[int, Match] = {}
        node, depth = self.root, 0
        while depth < len(keys) and (child := node.children.get(keys[depth])):
            shared = common_prefix_length(child.keys, keys[depth : depth + len(child.keys)])
            node, depth = child, depth + shared
            for replica, hold in child.holds.items():
                pinned = (depth, hold.pins) if hold.pins else found.get(replica, Match())[2:]
                found[replica] = Match(depth, hold.used_at, *pinned)
            if shared < len(child.keys):
                break
        return found

    def add(self, keys: list[int], replica: int, now: float, pins: int = 0) -> None:
        """`pins` is 1 as a call is sent, and -1 for the same keys as it ends."""
        node, depth = self.root, 0
        while depth < len(keys):
            if child := node.children.get(keys[depth]):
                _split(child, common_prefix_length(child.keys, keys[depth : depth + len(child.keys)]))
            else:
                child = node.children[keys[depth]] = _Node(keys[depth:], {})
            before = child.holds.get(replica, Hold()).pins
            child.holds[replica] = Hold(before + pins, now)
            self.pinned_tokens[replica] += len(child.keys) * (bool(before + pins) - bool(before))
            node, depth = child, depth + len(child.keys)

    def forget(self, keys: list[int], replica: int) -> Hold | None:
        """The replica no longer holds the last of these keys, nor anything after it. Returns that hold."""
        node, depth = self.root, 0
        while child := node.children.get(keys[depth]):
            shared = common_prefix_length(child.keys, keys[depth : depth + len(child.keys)])
            if depth + shared == len(keys):
                if shared > 1:
                    _split(child, shared - 1)
                    node = child
                hold = node.children[keys[-1]].holds.get(replica)
                _drop(node, [keys[-1]], replica)
                return hold
            if shared < len(child.keys):
                break
            node, depth = child, depth + shared
        return None

    def forget_all(self, replica: int) -> None:
        _drop(self.root, list(self.root.children), replica)


def _split(node: _Node, length: int) -> None:
    if length < len(node.keys):
        lower = _Node(node.keys[length:], dict(node.holds), node.children)
        node.keys, node.children = node.keys[:length], {lower.keys[0]: lower}


def _drop(parent: _Node, labels: list[int], replica: int) -> None:
    """What is pinned stays: news of an eviction comes late, and a call sent since will compute it again."""
    places = [(parent, label) for label in labels]
    while places:
        parent, label = places.pop()
        if (hold := (node := parent.children[label]).holds.get(replica)) is None:
            continue
        if not hold.pins:
            del node.holds[replica]
        if node.holds:
            places += [(node, below) for below in node.children]
        else:
            del parent.children[label]
