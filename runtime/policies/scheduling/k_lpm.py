"""k-LPM (Dexter et al., 2025): the oldest request, then k - 1 by longest prefix match, and so on."""

from sglang_repro.protocol import require_integer
from sglang_repro.runtime.policies.base import SchedulePolicy
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class KLongestPrefixMatch(SchedulePolicy):
    """Arrival order at k = 1, and the paper's order as k grows. Between them the worst wait is shorter."""

    def __init__(self, k: int = 2) -> None:
        require_integer("k", k, 1)
        self._k = k

    def on_reset(self) -> None:
        self._admitted = 0
        self._unstarted: dict[TokenSequence, None] = {}  # An ordered set.

    def on_arrival(self, sequence: TokenSequence) -> None:
        self._unstarted[sequence] = None

    def on_admit(self, sequence: TokenSequence) -> None:
        self._admitted += 1
        self.on_finish(sequence)

    def on_finish(self, sequence: TokenSequence) -> None:
        self._unstarted.pop(sequence, None)
        if self._unstarted:
            self.rerank(next(iter(self._unstarted)))

    def priority(self, sequence: TokenSequence, cached_tokens: int) -> tuple[bool, int]:
        is_due = self._admitted % self._k == 0 and sequence is next(iter(self._unstarted), None)
        return not is_due, -cached_tokens
