"""Least attained service by program, after Autellix (Luo et al., 2025).

A long program's calls must not hold up a short one's, and nobody knows in advance which is which.
"""

from collections.abc import Sequence

from cachetools import FIFOCache

from sglang_repro.runtime.policies.base import MAX_TRACKED, SchedulePolicy
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class LeastAttainedService(SchedulePolicy):
    """A program's service is the running time of its longest chain of calls, so branches count once."""

    def on_reset(self) -> None:
        self._attained: FIFOCache[str | None, float] = FIFOCache(MAX_TRACKED)
        self._inherited: dict[TokenSequence, float] = {}
        self._admitted_at: dict[TokenSequence, float] = {}

    def on_arrival(self, sequence: TokenSequence) -> None:
        self._inherited[sequence] = self._attained.get(sequence.origin.program, 0.0)

    def on_admit(self, sequence: TokenSequence) -> None:
        self._admitted_at.setdefault(sequence, self.now())

    def on_finish(self, sequence: TokenSequence) -> None:
        service, program = self._service(sequence), sequence.origin.program
        del self._inherited[sequence]
        if self._admitted_at.pop(sequence, None) is not None and program is not None:
            self._attained[program] = max(self._attained.get(program, 0.0), service)

    def on_program_end(self, program: str) -> None:
        self._attained.pop(program, None)

    def priority(self, sequence: TokenSequence, cached_tokens: int) -> float:
        return self._service(sequence)

    def victim(self, running: Sequence[TokenSequence]) -> TokenSequence:
        return max(running, key=lambda one: (-one.priority, self._service(one), one.arrival))

    def _service(self, sequence: TokenSequence) -> float:
        now = self.now()
        return self._inherited[sequence] + (now - self._admitted_at.get(sequence, now))
