"""Eviction by steps to next use, after KVFlow (Pan et al., 2025).

Agents that take turns defeat LRU: the one that has waited longest is the one that is about to run.
"""

import math
from dataclasses import dataclass

from cachetools import FIFOCache

from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.policies.base import MAX_TRACKED, EvictionPolicy
from sglang_repro.runtime.scheduling.sequence import TokenSequence


@dataclass
class _Pace:
    last_call: int
    gap: int
    """How many calls the engine got from this program's last call but one to its last."""


class NextUse(EvictionPolicy):
    """A call's hint `next_use` says how many calls later its program needs this prefix again; 1 if unsaid.

    The paper has one workflow, whose steps are the engine's. Here each program's are scaled by its pace.
    """

    def on_reset(self) -> None:
        self._calls = 0
        self._programs: FIFOCache[str | None, _Pace] = FIFOCache(MAX_TRACKED)

    def on_arrival(self, sequence: TokenSequence) -> None:
        origin, self._calls = sequence.origin, self._calls + 1
        if origin.program is not None:
            before = self._programs.get(origin.program)
            gap = self._calls - before.last_call if before else 0
            self._programs[origin.program] = _Pace(self._calls, gap)
            self.rerank()

    def on_finish(self, sequence: TokenSequence) -> None:
        if sequence.node is None or (pace := self._programs.get(sequence.origin.program)) is None:
            return
        steps = sequence.origin.hints.get("next_use")
        if not (isinstance(steps, int) and 0 < steps < 2**31):  # A client's hint must not fail other calls.
            steps = 1
        due = pace.last_call + steps * (pace.gap or len(self._programs))
        for node in sequence.node.lineage():
            # A shared prefix is as urgent as the most urgent of those that share it.
            is_awaited = node.policy_state is not None and node.policy_state > self._calls
            node.policy_state = min(node.policy_state, due) if is_awaited else due

    def on_program_end(self, program: str) -> None:
        self._programs.pop(program, None)
        self.rerank()

    def priority(self, node: Node) -> tuple[float, int]:
        """What is overdue counts as that far off: it is a suffix that varied, or its program has slowed."""
        if node.last_use.origin.program not in self._programs:
            return -math.inf, node.used_at
        return -abs((node.policy_state or self._calls) - self._calls), node.used_at
