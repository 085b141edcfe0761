"""The points of the tree from which a model with recurrent or windowed layers can go on."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from dataclasses import dataclass
from itertools import filterfalse

from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.layered_pool import CheckpointPool
from sglang_repro.runtime.cache.node import Node


@dataclass(slots=True)
class Checkpoint:
    state: array[int]
    """Slots of the KV pool, which hold the recurrent state at the node's end."""
    window: array[int]
    """The slots before the node's end, whose window layers' keys it keeps."""
    used_at: int = 0
    hits: int = 0

    @property
    def is_shared(self) -> bool:
        return self.hits > 1


class CheckpointStore:
    """A checkpoint is never pinned. It is evicted once it has been unused for longer than the next leaf."""

    def __init__(self, index: PrefixIndex, pool: CheckpointPool) -> None:
        self._index, self._pool = index, pool
        self.kept: OrderedDict[Node, Checkpoint] = OrderedDict()
        """In the order of their eviction."""
        index.before_evicting.append(self.drop)

    def add(self, node: Node, state: array[int], window: array[int]) -> None:
        self.kept[node] = Checkpoint(state, window)
        self._pool.checkpoint_slots += len(state)
        self._pool.hold(window, pinned=False)

    def touch(self, node: Node) -> None:
        if node in self.kept:
            self.kept[node].used_at = node.used_at
            self.kept.move_to_end(node)

    def supersede(self, resumed: Node, end: Node) -> None:
        """A conversation has grown from `resumed` to `end`. Evict its outdated checkpoints first."""
        passed = [node for node in resumed.lineage() if len(node.children) == 1]
        forks = [node for node in end.lineage(above=resumed) if len(node.children) > 1]
        if (
            forks
            and len(forks[-1].children) == 2
            and resumed in self.kept
            and not self.kept[resumed].is_shared
        ):
            # The last turn ended on a branch that this turn's prompt has left, so nobody returns there.
            dead_ends = [node for node in forks[-1].children.values() if not node.pins]
            while dead_ends and len(dead_ends[-1].children) == 1:
                dead_ends += dead_ends[-1].children.values()
            passed += [forks[-1], *dead_ends]
        for node in passed:
            if (checkpoint := self.kept.get(node)) and not checkpoint.is_shared:
                checkpoint.used_at = 0
                self.kept.move_to_end(node, last=False)

    def drop(self, node: Node) -> None:
        if checkpoint := self.kept.pop(node, None):
            self._pool.checkpoint_slots -= len(checkpoint.state)
            self._pool.let_go(checkpoint.window, pinned=False)
            self._pool.free(checkpoint.state)

    def evict(self, slots: int) -> int:
        """Free that many slots, if there are: spare keys first. Returns how many tokens left the tree."""
        pool, index, tokens = self._pool, self._index, 0
        wanted = pool.free_tokens + slots
        while (lacking := wanted - pool.free_tokens) > 0:
            if pool.shed(lacking):
                continue
            leaf, oldest = index.next_to_evict(), next(filterfalse(self._is_in_demand, self.kept), None)
            if oldest and self.kept[oldest].is_shared and self.kept[oldest].used_at < oldest.used_at:
                self.touch(oldest)  # Like a node, it is in use for as long as anything under it is.
            elif oldest and (leaf is None or self.kept[oldest].used_at <= leaf.used_at):
                self.drop(oldest)
            elif leaf:
                tokens += index.evict(1)
            elif self.kept:
                self.drop(next(iter(self.kept)))
            else:
                break
        return tokens

    def has_room(self, node: Node, slots: int) -> bool:
        """Whether a checkpoint fits at this node without evicting one above it that is in demand."""
        above = [self.kept[one] for one in node.lineage() if one in self.kept and self._is_in_demand(one)]
        return slots + sum(len(one.state) for one in above) <= self._index.available_slots

    def _is_in_demand(self, node: Node) -> bool:
        """Whether it is shared and sequences run under it, as with a system prompt. Such ones go last."""
        return node.pins > 0 and (self.kept[node].is_shared or len(node.children) > 1)
