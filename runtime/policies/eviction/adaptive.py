"""Ours: evicts what is least likely to come back soon, as learned from the traffic itself.

It remembers far more prefixes than the pool holds, by their hashes, and so sees returns that the cache has
missed. Each segment of a request is of some kind; a life table says what a segment of that kind and age is
still worth. It reads only tokens: no clock, no hint, and not even that a program has ended.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import groupby

from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.policies.base import EvictionPolicy
from sglang_repro.runtime.policies.eviction.life_table import Kind, LifeTable
from sglang_repro.runtime.scheduling.sequence import TokenSequence

# These bound its memory and its time, whatever the size of the pool.
BLOCKS_IN_POOL, REMEMBERED_POOLS, RANKINGS_PER_POOL, SEGMENTS_PER_FIT = 4096, 32, 16, 64


@dataclass(eq=False, slots=True)
class _Segment:
    """Consecutive blocks of one request that have all been used equally often."""

    kind: Kind
    hashes: list[int]
    end: int
    """The position after its last token."""
    uses: int
    unclaimed: int
    """Its blocks that no later request has had."""
    idle_since: int | None = None


class Adaptive(EvictionPolicy):
    def on_reset(self) -> None:
        self._block = max(1, self.pool_tokens() // BLOCKS_IN_POOL)
        self._table = LifeTable()
        self._latest: dict[int, _Segment] = {}  # By the hash of a block.
        self._idle: dict[_Segment, None] = {}  # Oldest first.
        self._requests = self._fitted_at = self._evicted = 0  # Ages are in requests.

    def on_admit(self, sequence: TokenSequence) -> None:
        if sequence.preemptions:
            return
        self._requests += 1
        hashes = _block_hashes(sequence.keys, self._block)
        parts = [(old, list(own)) for old, own in groupby(hashes, self._latest.get)]
        # A conversation's later turn repeats more segments than its first, and is likelier to have another.
        depth = sum(old is not None for old, _ in parts).bit_length()
        size = sum(len(own) for old, own in parts if old is None).bit_length()
        segments = sequence.use.policy_state = []
        for old, own in parts:
            kind = ("repeated", old.uses.bit_length(), size) if old else ("new", depth, size)
            self._add(segments, kind, own, old, is_reuse=True)
        self._add(segments, ("output", depth, size), [], None, is_reuse=False)

    def on_finish(self, sequence: TokenSequence) -> None:
        if (segments := sequence.use.policy_state) is None:
            return
        output = segments.pop()
        hashes = _block_hashes(sequence.keys[:-1], self._block)[output.end // self._block :]
        for old, own in [(old, list(own)) for old, own in groupby(hashes, self._latest.get)] or [(None, [])]:
            self._add(segments, output.kind, own, old, is_reuse=False)
        for segment in segments:
            segment.idle_since = self._requests
            if segment.unclaimed:
                self._idle[segment] = None
        self._forget_oldest()
        if sequence.node is None:
            self.rerank()

    def on_evict(self, node: Node) -> None:
        self._evicted += len(node.keys)
        if self._evicted * RANKINGS_PER_POOL >= self.pool_tokens():
            self._evicted = 0
            if self._requests - self._fitted_at > len(self._idle) // SEGMENTS_PER_FIT:
                self._fitted_at = self._requests
                self._table.fit(
                    (one.kind, self._age(one), one.unclaimed / len(one.hashes)) for one in self._idle
                )
            self.rerank()

    def priority(self, node: Node) -> tuple[float, int]:
        segments = node.last_use.policy_state
        middle = node.depth - (len(node.keys) + 1) // 2
        segment = segments[bisect_right(segments, middle, hi=len(segments) - 1, key=lambda one: one.end)]
        if segment.idle_since is None:  # Its sequence was preempted, and will be back.
            return float("inf"), node.used_at
        return self._table.worth(segment.kind, self._age(segment)), node.used_at

    def _add(
        self, segments: list[_Segment], kind: Kind, hashes: list[int], old: _Segment | None, *, is_reuse: bool
    ) -> None:
        end = (segments[-1].end if segments else 0) + len(hashes) * self._block
        segments.append(segment := _Segment(kind, hashes, end, old.uses + 1 if old else 1, len(hashes)))
        self._latest |= dict.fromkeys(hashes, segment)
        if old is not None:
            self._close(old, len(hashes), is_reuse=is_reuse)
        else:
            self._table.forget(len(hashes) / (REMEMBERED_POOLS * BLOCKS_IN_POOL))

    def _close(self, segment: _Segment, blocks: int, *, is_reuse: bool) -> None:
        segment.unclaimed -= blocks
        if segment in self._idle:
            self._table.note(
                segment.kind, self._age(segment), blocks / len(segment.hashes), is_reuse=is_reuse
            )
            if not segment.unclaimed:
                del self._idle[segment]

    def _forget_oldest(self) -> None:
        while len(self._latest) > REMEMBERED_POOLS * BLOCKS_IN_POOL and self._idle:
            oldest = next(iter(self._idle))
            self._close(oldest, oldest.unclaimed, is_reuse=False)
            for block in oldest.hashes:
                if self._latest.get(block) is oldest:
                    del self._latest[block]

    def _age(self, segment: _Segment) -> int:
        return self._requests - (segment.idle_since or 0)


def _block_hashes(keys: list[int], size: int) -> list[int]:
    """For each whole block, a hash of all the keys up to its end."""
    prefix = 0
    return [prefix := hash((prefix, block)) for block in zip(*[iter(keys)] * size, strict=False)]
