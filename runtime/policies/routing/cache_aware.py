"""The default of SGLang's router, with its parameters: the longest match, unless the load is uneven."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sglang_repro.runtime.policies.routing.base import (
    ReplicaState,
    RoutedCall,
    RouterPolicy,
    cheapest,
    require_amounts,
)


@dataclass
class CacheAware(RouterPolicy):
    cache_threshold: float = 0.3
    """The share of a prompt that must match. Below it, the replica that has been sent least text gets it."""
    balance_abs_threshold: int = 64
    balance_rel_threshold: float = 1.5

    def __post_init__(self) -> None:
        require_amounts(**vars(self))

    def on_reset(self) -> None:
        self._sent: Counter[int] = Counter()

    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        fewest, most = min(one.calls for one in replicas), max(one.calls for one in replicas)
        if most - fewest > self.balance_abs_threshold and most > fewest * self.balance_rel_threshold:
            index = cheapest(replicas, lambda one: one.calls)
        elif max(one.cached_tokens for one in replicas) > self.cache_threshold * len(call.tokens):
            index = cheapest(replicas, lambda one: -one.cached_tokens)
        else:
            index = cheapest(replicas, lambda one: self._sent[one.number])
        self._sent[replicas[index].number] += len(call.tokens) - replicas[index].cached_tokens
        return index
