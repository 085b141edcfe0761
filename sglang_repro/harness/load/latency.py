"""The latencies of calls and programs, and their statistics."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from sglang_repro.harness.load.driver import Outcome
from sglang_repro.protocol import CallRecord, Generation
from sglang_repro.results.record import Spread

PERCENTILES = (50, 95, 99)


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


def latencies(succeeded: Sequence[Outcome]) -> dict[str, Spread]:
    calls = [call for outcome in succeeded for call in outcome.calls]
    return {
        "latency_s": spread(outcome.latency_s for outcome in succeeded),
        "ttft_s": spread(map(time_to_first_token, calls)),
        "tpot_s": spread(map(time_per_output_token, calls)),
    }


def spread(samples: Iterable[float | None]) -> Spread:
    known = [sample for sample in samples if sample is not None]
    percentiles = {f"p{rank}": float(np.percentile(known, rank)) if known else None for rank in PERCENTILES}
    return {"mean": fmean(known) if known else None, **percentiles}
