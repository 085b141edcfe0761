"""The ablation of the paper's router: the replicas take turns."""

from sglang_repro.protocol import Origin
from sglang_repro.runtime.policies.base import RouterPolicy


class RoundRobin(RouterPolicy):
    def choose(self, keys: list[int], origin: Origin) -> int:
        return min(self.in_flight, key=self.last_used.__getitem__)
