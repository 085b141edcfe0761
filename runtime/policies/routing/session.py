"""Session affinity: a program starts on the replica with the fewest calls, and stays there."""

from collections.abc import Sequence

from sglang_repro.runtime.policies.base import MAX_TRACKED
from sglang_repro.runtime.policies.routing.base import ReplicaState, RoutedCall, RouterPolicy, cheapest


class SessionAffinity(RouterPolicy):
    def on_reset(self) -> None:
        self._homes: dict[str, int] = {}

    def on_program_end(self, program: str) -> None:
        self._homes.pop(program, None)

    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        if (program := call.origin.program) is None:
            return cheapest(replicas, lambda one: one.calls)
        home = self._homes.pop(program, None)
        index = cheapest(replicas, lambda one: one.number != home)
        self._homes[program] = replicas[index].number
        if len(self._homes) > MAX_TRACKED:
            del self._homes[next(iter(self._homes))]
        return index
