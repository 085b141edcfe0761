"""Deficit longest prefix match, or DLPM (Cao et al., 2025): the paper's order, within each tenant's quota."""

from cachetools import FIFOCache

from sglang_repro.protocol import require_integer
from sglang_repro.runtime.policies.base import MAX_TRACKED, SchedulePolicy
from sglang_repro.runtime.scheduling.sequence import TokenSequence

OUTPUT_WEIGHT = 2


class FairLongestPrefixMatch(SchedulePolicy):
    """A tenant pays for the tokens that it computes, and is passed over while it has no credit. Once no
    waiting tenant has any, all who lack it get a quantum more. A larger quantum gives more hits, less evenly.
    """

    def __init__(self, quantum: int = 4096) -> None:
        require_integer("quantum", quantum, 1)
        self._quantum = quantum

    def on_reset(self) -> None:
        self._credit: FIFOCache[str | None, int] = FIFOCache(MAX_TRACKED)
        self._waiting: dict[str | None, set[TokenSequence]] = {}

    def on_arrival(self, sequence: TokenSequence) -> None:
        self._waiting.setdefault(sequence.origin.tenant, set()).add(sequence)
        self._refill()

    def on_admit(self, sequence: TokenSequence) -> None:
        self._charge(sequence, sequence.uncomputed)

    def on_finish(self, sequence: TokenSequence) -> None:
        self._charge(sequence, OUTPUT_WEIGHT * (len(sequence.tokens) - sequence.prompt_length))

    def priority(self, sequence: TokenSequence, cached_tokens: int) -> tuple[bool, int]:
        return self._left(sequence.origin.tenant) <= 0 and not sequence.preemptions, -cached_tokens

    def _charge(self, sequence: TokenSequence, tokens: int) -> None:
        tenant = sequence.origin.tenant
        (waiting := self._waiting.get(tenant, set())).discard(sequence)
        if not waiting:
            self._waiting.pop(tenant, None)
        self._pay(tenant, -tokens)
        self._refill()

    def _refill(self) -> None:
        while self._waiting and all(self._left(tenant) <= 0 for tenant in self._waiting):
            for tenant in [tenant for tenant, credit in self._credit.items() if credit <= 0]:
                self._pay(tenant, self._quantum)

    def _pay(self, tenant: str | None, tokens: int) -> None:
        before = self._left(tenant)
        self._credit[tenant] = before + tokens
        if (before > 0) != (before + tokens > 0) and tenant in self._waiting:
            self.rerank(*self._waiting[tenant])

    def _left(self, tenant: str | None) -> int:
        return self._credit.get(tenant, self._quantum)
