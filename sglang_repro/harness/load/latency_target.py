"""Limits on latency, and which requests keep to them."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sglang_repro.harness.load.driver import Outcome
from sglang_repro.protocol import CallRecord, Generation


@dataclass
class Target:
    """configs/run.yaml says what each means."""

    seconds: float | None = None
    metric: str = "latency_s.p95"
    ttft: float | None = None
    tpot: float | None = None
    share: float = 0.9
    rate: float | None = None

    def check(self) -> None:
        if not re.fullmatch(r"(latency|ttft|tpot)_s\.(mean|p50|p95|p99)", self.metric):
            raise ValueError(
                "target.metric is latency_s, ttft_s or tpot_s, and then .mean, .p50, .p95 or .p99"
            )
        if not 0 < self.share <= 1:
            raise ValueError(f"target.share must be above 0 and at most 1, not {self.share}")

    @property
    def limits_requests(self) -> bool:
        return bool(self.ttft or self.tpot)

    @property
    def is_set(self) -> bool:
        return self.limits_requests or bool(self.seconds)

    def tally(self, outcomes: Iterable[Outcome]) -> tuple[int, int]:
        """The requests that met both limits, and all. A failed program's miss, as does its failed one."""
        met = judged = 0
        for outcome in outcomes:
            judged += len(outcome.calls) + bool(outcome.error)
            if not outcome.error:
                met += sum(
                    first <= (self.ttft or first) and (each or 0) <= (self.tpot or math.inf)
                    for first, each in times_at_worst(outcome)
                )
        return met, judged

    def samples(self, outcomes: Iterable[Outcome]) -> list[float]:
        """Those that `metric` is a statistic of. Replies of one token give none for the later ones."""
        quantity = self.metric.partition(".")[0]
        if quantity == "latency_s":
            return [outcome.finished_at - outcome.started_at for outcome in outcomes]
        times = (pair[quantity == "tpot_s"] for outcome in outcomes for pair in times_at_worst(outcome))
        return [seconds for seconds in times if seconds is not None]


def times_at_worst(outcome: Outcome) -> Iterator[tuple[float, float | None]]:
    """Of each call: to the first token, and for each later one. What is not reported fills the whole call."""
    for call in outcome.calls:
        whole, tokens = call.finished_at - call.started_at, call.reply.usage.output_tokens
        if (first := time_to_first_token(call)) is None:
            first = whole
        has_later = isinstance(call.reply, Generation) and tokens not in (0, 1)
        if (each := time_per_output_token(call)) is None and has_later:
            each = whole / ((tokens or 2) - 1)
        yield first + (outcome.late_s or 0) * (call is outcome.calls[0]), each


def time_to_first_token(call: CallRecord) -> float | None:
    """A `select` has its whole answer at once."""
    first = call.reply.first_token_at if isinstance(call.reply, Generation) else call.finished_at
    return None if first is None else first - call.started_at


def time_per_output_token(call: CallRecord) -> float | None:
    reply = call.reply
    if not isinstance(reply, Generation) or reply.first_token_at is None or not reply.usage.output_tokens:
        return None
    if (came := reply.delivery) is not None:
        return came.seconds / came.later_tokens if came.seconds and came.later_tokens else None
    later = reply.usage.output_tokens - 1
    return (call.finished_at - reply.first_token_at) / later if later else None
