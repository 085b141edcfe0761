"""The simple routers: the paper's ablation, and the usual load balancers."""

import random
from collections.abc import Sequence

from cachetools import LRUCache

from sglang_repro.runtime.policies.base import MAX_TRACKED
from sglang_repro.runtime.policies.routing.base import ReplicaState, RoutedCall, RouterPolicy, cheapest


class RoundRobin(RouterPolicy):
    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        return cheapest(replicas, lambda one: one.last_call)


class LeastPrefill(RouterPolicy):
    """The replica with the fewest prompt tokens to compute, counting this call's."""

    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        return cheapest(replicas, lambda one: one.queued_tokens - one.cached_tokens)


class PowerOfTwo(RouterPolicy):
    """Of two replicas drawn at random, the one with fewer calls (Mitzenmacher, 2001)."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed

    def on_reset(self) -> None:
        self._random = random.Random(self._seed)

    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        drawn = self._random.sample(range(len(replicas)), min(2, len(replicas)))
        return min(drawn, key=lambda index: replicas[index].calls)


class SessionAffinity(RouterPolicy):
    """A program starts on the replica with the fewest calls, and stays there."""

    def on_reset(self) -> None:
        self._homes: LRUCache[str, int] = LRUCache(MAX_TRACKED)

    def on_program_end(self, program: str) -> None:
        self._homes.pop(program, None)

    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        if (program := call.origin.program) is None:
            return cheapest(replicas, lambda one: one.calls)
        home = self._homes.get(program)
        index = cheapest(replicas, lambda one: one.number != home)
        self._homes[program] = replicas[index].number
        return index
