"""Belady's rule (1966): evict what is next needed furthest ahead. It knows the future, so it is a bound."""

import math
from itertools import groupby

from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.cache.pool import SlotPool
from sglang_repro.runtime.cache.radix import RadixTree
from sglang_repro.runtime.policies.base import EvictionPolicy
from sglang_repro.runtime.policies.eviction.basic import LeastRecentlyUsed
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class Belady(EvictionPolicy):
    """Its future is a rehearsal: what ran before the last flush. The harness runs one unasked.

    The future is a radix tree of its own. There, a node's `policy_state` is a linked list of the requests
    that will need it, as (the next one's number, the rest), which both parts can keep if the node is split.
    """

    def __init__(self) -> None:
        self._seen: list[list[int]] = []

    def on_reset(self) -> None:
        pool = SlotPool(sum(map(len, self._seen)))
        pool.audits = False
        self._future = future = RadixTree(pool, LeastRecentlyUsed())
        while self._seen:
            keys = self._seen.pop()
            for node in future.insert(future.root, keys, pool.allocate(len(keys))).node.lineage():
                node.policy_state = len(self._seen), node.policy_state

    def on_admit(self, sequence: TokenSequence) -> None:
        if not sequence.preemptions:
            self._seen.append(keys := sequence.keys[: sequence.reusable])
            for node in self._future.acquire(keys, len(keys)).lineage():
                if node.policy_state:
                    _, node.policy_state = node.policy_state

    def on_finish(self, sequence: TokenSequence) -> None:
        keys = sequence.keys
        sequence.use.policy_state = end = self._future.acquire(keys, len(keys))
        for _, alike in groupby(end.lineage(), _next_use):
            self.split(keys[: next(alike).depth])  # So that a tail which nobody will need goes by itself.
        self.rerank()

    def priority(self, node: Node) -> tuple[float, int]:
        if (end := node.last_use.policy_state) is None:  # Its sequence was preempted, and will be back.
            return 0, node.used_at
        start, next_use = node.depth - len(node.keys), math.inf
        while end.depth > start:  # Up to the future's node that has this one's first token.
            end, next_use = end.parent, _next_use(end)
        return -next_use, node.used_at


def _next_use(future_node: Node) -> float:
    return future_node.policy_state[0] if future_node.policy_state else math.inf
