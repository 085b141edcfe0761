"""Longest prefix match, which is the paper's order, and the two of its ablations."""

import random

from sglang_repro.runtime.policies.base import SchedulePolicy
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class LongestPrefixMatch(SchedulePolicy):
    """Visits the requests' own prefix tree depth first, so no edge is computed twice (Theorem 3.1)."""

    def priority(self, sequence: TokenSequence, cached_tokens: int) -> int:
        return -cached_tokens


class FirstComeFirstServed(SchedulePolicy):
    def priority(self, sequence: TokenSequence, cached_tokens: int) -> int:
        return sequence.arrival


class RandomOrder(SchedulePolicy):
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def priority(self, sequence: TokenSequence, cached_tokens: int) -> float:
        return random.Random(f"{self._seed} {sequence.arrival}").random()
