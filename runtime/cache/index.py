"""What every prefix index shares: reference counts, eviction, and the hand-over of slots."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple, Protocol

from sortedcontainers import SortedDict

from sglang_repro.runtime.cache.node import Node, Use
from sglang_repro.runtime.cache.pool import SlotPool, slot_array


class EvictionOrder(Protocol):
    """What an index asks of an eviction policy."""

    def priority(self, node: Node) -> Any: ...

    def on_insert(self, node: Node) -> None: ...

    def on_hit(self, node: Node) -> None: ...

    def on_evict(self, node: Node) -> None: ...


class Insertion(NamedTuple):
    node: Node
    known: int
    """How long a prefix the index held already."""
    whole: int
    """How much of that had the keys of all layers."""


class PrefixIndex(ABC):
    """Maps prefixes to the slots that hold their KV. It owns the slots in its nodes."""

    granularity = 1
    """The page size: a match is a multiple of this many tokens."""
    operations = ("match_length", "acquire", "release", "record_hit", "claim", "slots_of", "insert", "evict")

    def __init__(self, pool: SlotPool, policy: EvictionOrder, page_size: int | None = None) -> None:
        self.pool, self.granularity = pool, page_size or self.granularity
        self.root = Node([], slot_array(), parent=None, depth=0, created_at=0, used_at=0)
        self.evictable_tokens = 0
        self.policy = policy
        self._ticks = itertools.count(1)
        # The unpinned leaves, in the order of their eviction, so that eviction never scans the tree.
        self._candidates: SortedDict[tuple[Any, int], Node] = SortedDict()
        self._ranks: dict[Node, tuple[Any, int]] = {}
        self._all_stale = False
        self._stale: dict[Node, None] = {}
        self.before_evicting: list[Callable[[Node], None]] = []

    @property
    def available_slots(self) -> int:
        return self.pool.free_tokens + self.evictable_tokens + self.pool.reclaimable

    @property
    def available_tokens(self) -> int:
        return self.available_slots // self.pool.token_slots

    def match_length(self, keys: list[int], limit: int) -> int:
        """How much of `keys[:limit]` is cached. Changes nothing, so a tree that splits overrides it."""
        return self._locate(self.root, keys, limit).depth

    @abstractmethod
    def _locate(self, start: Node, keys: list[int], limit: int) -> Node:
        """The node at or below `start` that ends where the cached part of `keys[:limit]` ends."""

    @abstractmethod
    def _piece_starts(self, begin: int, end: int) -> range:
        """How new positions are cut into nodes: where each starts, stepping by its length."""

    def continuation(self, held: Node, keys: list[int], count: int) -> list[int]:
        """Up to `count` keys that have followed all of `keys`, whose start is `held`. Changes nothing."""
        return []

    def acquire(self, keys: list[int], limit: int) -> Node:
        """Pin the cached part of `keys[:limit]`, until `release`."""
        node = self._locate(self.root, keys, limit)
        self._pin(node)
        return node

    def release(self, held: Node) -> None:
        for node in held.lineage():
            node.pins -= 1
            if node.pins == 0:
                self.evictable_tokens += len(node.keys)
                self._offer(node)

    def record_hit(self, held: Node, use: Use | None = None) -> None:
        now = next(self._ticks)
        for node in held.lineage():
            node.used_at, node.last_use = now, use or node.last_use
            node.hits += 1
            self.policy.on_hit(node)

    def touch(self, keys: list[int], limit: int) -> int:
        """Make the cached part of `keys[:limit]` the most recently used, and return its length."""
        end, now = self._locate(self.root, keys, limit), next(self._ticks)
        for node in end.lineage():
            node.used_at = now
        self.rerank([end])
        return end.depth

    def claim(self, held: Node) -> int:
        """Charge the caller for this prefix's tokens that a hint computed. Returns how many were unpaid."""
        tokens = 0
        for node in held.lineage():
            tokens += len(node.keys) * node.unclaimed
            node.unclaimed = False
        return tokens

    def prove(self, held: Node) -> None:
        for node in itertools.takewhile(lambda node: not node.is_proven, held.lineage()):
            node.is_proven = True

    def hide_unproven(self, held: Node) -> int:
        """Let nothing match this prefix past its proven part, whose length is returned. Pins stay valid."""
        unproven = [node for node in held.lineage() if not node.is_proven]
        if not unproven:
            return held.depth
        first = unproven[-1]
        assert first.parent is not None
        del first.parent.children[self._label(first.keys, 0)]
        first.keys = [-(2**63) + next(self._ticks), *first.keys[1:]]
        self._attach(first)
        return first.parent.depth

    def slots_of(self, node: Node, above: Node | None = None) -> array[int]:
        slots = slot_array()
        for part in reversed(list(node.lineage(above))):
            slots += part.slots
        return slots

    def insert(
        self, held: Node, keys: list[int], slots: array[int], *, hint: bool = False, use: Use | None = None
    ) -> Insertion:
        """Cache the positions that `slots` covers past `held`, and move the pin down to their end.

        Where the index has a position already, the caller's slot is freed and replaced in `slots`. Slots
        past the returned node are still the caller's.
        """
        node = self._locate(held, keys, len(slots))
        known, cached = node.depth, self.slots_of(node, above=held)
        whole = held.depth + self.pool.merge(slots[held.depth : known], cached)
        slots[held.depth : known] = cached
        for refilled in node.lineage(above=held) if whole < known else ():
            refilled.is_proven = False

        now, use = next(self._ticks), use or Use()
        for ancestor in node.lineage():
            ancestor.used_at, ancestor.last_use = now, use
        starts = self._piece_starts(known, len(slots))
        for start in starts:
            end = start + starts.step
            node = Node(keys[start:end], slots[start:end], node, end, now, now, unclaimed=hint, last_use=use)
            self._attach(node)
            self.evictable_tokens += len(node.keys)
            self.policy.on_insert(node)
        self._pin(node)
        self.release(held)
        return Insertion(node, known, whole)

    def rerank(self, nodes: Collection[Node]) -> None:
        self._all_stale |= not nodes
        self._stale |= dict.fromkeys(node for node in nodes if node in self._ranks)

    def next_to_evict(self) -> Node | None:
        if self._all_stale or self._stale:
            self._rank_again()
        return self._candidates.peekitem(0)[1] if self._candidates else None

    def evict(self, tokens: int) -> int:
        """Free whole leaves until that many slots are freed or none is left. Returns the count."""
        freed = 0
        while freed < tokens and (leaf := self.next_to_evict()):
            del self._candidates[self._ranks.pop(leaf)]
            for listener in self.before_evicting:
                listener(leaf)
            assert leaf.parent is not None
            del leaf.parent.children[self._label(leaf.keys, 0)]
            self.pool.free(leaf.slots)
            self.evictable_tokens -= len(leaf.keys)
            freed += len(leaf.keys)
            self.policy.on_evict(leaf)
            self._offer(leaf.parent)
        return freed

    def _rank_again(self) -> None:
        stale = list(self._ranks) if self._all_stale else [one for one in self._stale if one in self._ranks]
        self._all_stale, self._stale = False, {}
        for node in stale:
            old = self._ranks[node]
            if (rank := (self.policy.priority(node), old[1])) != old:
                del self._candidates[old]
                self._ranks[node], self._candidates[rank] = rank, node

    def _label(self, keys: list[int], start: int) -> Hashable:
        """What a parent files the child that starts at `keys[start]` under."""
        return tuple(keys[start : start + self.granularity])

    def _attach(self, node: Node) -> None:
        assert node.parent is not None
        node.parent.children[self._label(node.keys, 0)] = node

    def _pin(self, held: Node) -> None:
        for node in held.lineage():
            if node.pins == 0:
                self.evictable_tokens -= len(node.keys)
                if node in self._ranks:
                    del self._candidates[self._ranks.pop(node)]
            node.pins += 1

    def _offer(self, node: Node) -> None:
        if node.pins == 0 and not node.children and node is not self.root:
            self._ranks[node] = rank = (self.policy.priority(node), next(self._ticks))
            self._candidates[rank] = node
