"""Of two replicas drawn at random, the one with fewer calls (Mitzenmacher, 2001)."""

import random
from collections.abc import Sequence

from sglang_repro.runtime.policies.routing.base import ReplicaState, RoutedCall, RouterPolicy


class PowerOfTwo(RouterPolicy):
    def __init__(self, seed: int = 0) -> None:
        self._seed = seed

    def on_reset(self) -> None:
        self._random = random.Random(self._seed)

    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        drawn = self._random.sample(range(len(replicas)), min(2, len(replicas)))
        return min(drawn, key=lambda index: replicas[index].calls)
