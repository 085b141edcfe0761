"""The ablation of the paper's router: the replicas take turns."""

from collections.abc import Sequence

from sglang_repro.runtime.policies.routing.base import ReplicaState, RoutedCall, RouterPolicy, cheapest


class RoundRobin(RouterPolicy):
    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        return cheapest(replicas, lambda one: one.last_call)
