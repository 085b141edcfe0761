"""The order in which waiting sequences are admitted."""

import random
from typing import Any, Protocol, runtime_checkable

from sglang_repro.runtime.scheduling.sequence import TokenSequence


@runtime_checkable
class SchedulePolicy(Protocol):
    def priority(self, sequence: TokenSequence, cached_tokens: int) -> Any:
        """The lowest is admitted first, and the earliest arrival among equals.

        Asked when a sequence starts to wait, when more of it becomes cached, and when it reaches the front
        with less cached than before.
        """


class LongestPrefixMatch:
    """Visits the requests' own prefix tree depth first, so no edge is computed twice (Theorem 3.1)."""

    def priority(self, sequence: TokenSequence, cached_tokens: int) -> int:
        return -cached_tokens


class FirstComeFirstServed:
    def priority(self, sequence: TokenSequence, cached_tokens: int) -> int:
        return sequence.arrival


class RandomOrder:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def priority(self, sequence: TokenSequence, cached_tokens: int) -> float:
        return random.Random(f"{self._seed} {sequence.arrival}").random()
