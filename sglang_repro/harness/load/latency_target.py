"""Holds finished programs against the limits on latency."""

import math
from collections.abc import Iterable, Iterator

from sglang_repro.harness.config import Target
from sglang_repro.harness.load.driver import Outcome
from sglang_repro.harness.load.latency import spread, time_per_output_token, time_to_first_token
from sglang_repro.protocol import Generation


class Attainment:
    """Counts what keeps to a target, whose limits are multiplied by `scale`."""

    def __init__(self, target: Target, outcomes: Iterable[Outcome] = (), scale: float = 1) -> None:
        self._share = target.share
        self._ttft, self._tpot, self._seconds = (
            scale * (limit or math.inf) for limit in (target.ttft, target.tpot, target.seconds)
        )
        self._quantity, _, self._statistic = target.metric.partition(".")
        self.requests = self.met = 0
        self._samples: list[float] = []
        self._slow_samples = 0
        for outcome in outcomes:
            self.add(outcome)

    def add(self, outcome: Outcome) -> None:
        """All of a failed program's requests miss, and the one that failed counts too."""
        times = list(_times_at_worst(outcome))
        self.requests += len(times) + bool(outcome.error)
        if not outcome.error:
            self.met += sum(first <= self._ttft and (each or 0) <= self._tpot for first, each in times)
        samples = {
            "latency_s": [outcome.latency_s],
            "ttft_s": [first for first, _ in times],
            "tpot_s": [each for _, each in times if each is not None],  # A reply of one token has none.
        }[self._quantity]
        self._samples += samples
        self._slow_samples += sum(seconds > self._seconds for seconds in samples)

    def is_missed(self, tolerance: float = 1) -> bool:
        """`tolerance` multiplies the share of requests that may miss."""
        statistic = spread(self._samples)[self._statistic] or 0
        return statistic > self._seconds or self._has_too_many_misses(tolerance)

    def is_lost(self, tolerance: float) -> bool:
        """Whether over `tolerance` times the allowed share has missed. It is cheap enough to ask often."""
        allowed = 1 if self._statistic == "mean" else 1 - int(self._statistic[1:]) / 100
        is_slow = self._slow_samples > tolerance * allowed * len(self._samples) + 1
        return is_slow or self._has_too_many_misses(tolerance)

    def _has_too_many_misses(self, tolerance: float) -> bool:
        return self.requests - self.met > tolerance * (1 - self._share) * self.requests + 1e-9


def _times_at_worst(outcome: Outcome) -> Iterator[tuple[float, float | None]]:
    """Of each call: to the first token, and for each later one. What is not reported fills the whole call."""
    for call in outcome.calls:
        whole, tokens = call.finished_at - call.started_at, call.reply.usage.output_tokens
        if (first := time_to_first_token(call)) is None:
            first = whole
        has_later = isinstance(call.reply, Generation) and tokens not in (0, 1)
        if (each := time_per_output_token(call)) is None and has_later:
            each = whole / ((tokens or 2) - 1)
        yield first + (outcome.late_s or 0) * (call is outcome.calls[0]), each
