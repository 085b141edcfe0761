"""The cost of NVIDIA Dynamo's KV router, at temperature 0: KV to compute, plus KV to read in decoding."""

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
class KvCost(RouterPolicy):
    overlap_score_weight: float = 1.0

    def __post_init__(self) -> None:
        require_amounts(**vars(self))

    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        def cost(one: ReplicaState) -> float:
            prefill = one.queued_tokens + len(call.tokens) - one.cached_tokens
            decode = one.active_tokens + len(call.tokens) - one.shared_tokens
            return self.overlap_score_weight * prefill + decode

        return cheapest(replicas, cost)
