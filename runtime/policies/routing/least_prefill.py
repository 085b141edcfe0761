"""The replica with the fewest prompt tokens to compute, this call's among them."""

from collections.abc import Sequence

from sglang_repro.runtime.policies.routing.base import ReplicaState, RoutedCall, RouterPolicy, cheapest


class LeastPrefill(RouterPolicy):
    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        return cheapest(replicas, lambda one: one.queued_tokens - one.cached_tokens)
