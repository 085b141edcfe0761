"""Belady's rule (1966): evict what is next needed furthest ahead. It knows the future, so it is a bound."""

import math
from collections import defaultdict, deque
from itertools import groupby

from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.policies.base import EvictionPolicy
from sglang_repro.runtime.policies.eviction.block_hashes import block_hashes, block_tokens
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class Belady(EvictionPolicy):
    """Its future is a rehearsal: what ran before the last flush. The harness runs one unasked."""

    def __init__(self) -> None:
        self._seen: list[list[int]] = []

    def on_reset(self) -> None:
        self._block = block_tokens(self.pool_tokens())
        self._future: defaultdict[int, deque[int]] = defaultdict(deque)
        for number, hashes in enumerate(self._seen):
            for block in hashes:
                self._future[block].append(number)
        self._seen = []

    def on_admit(self, sequence: TokenSequence) -> None:
        if not sequence.preemptions:
            self._seen.append(hashes := block_hashes(sequence.keys[: sequence.reusable], self._block))
            for uses in filter(None, map(self._future.get, hashes)):
                uses.popleft()

    def on_finish(self, sequence: TokenSequence) -> None:
        keys = sequence.keys
        sequence.use.policy_state = hashes = block_hashes(keys, self._block)
        position = 0
        for _, alike in groupby(hashes, self._next_use):
            position += len(list(alike)) * self._block
            self.split(keys[:position])  # So that a tail which nobody will need goes by itself.
        self.rerank()

    def priority(self, node: Node) -> tuple[float, int]:
        if (hashes := node.last_use.policy_state) is None:  # Its sequence was preempted, and will be back.
            return 0, node.used_at
        first = (node.depth - len(node.keys)) // self._block
        return -(self._next_use(hashes[first]) if first < len(hashes) else math.inf), node.used_at

    def _next_use(self, block: int) -> float:
        return uses[0] if (uses := self._future.get(block)) else math.inf
