"""The latencies of calls and programs, and their statistics."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from sglang_repro.harness.load.driver import Outcome
from sglang_repro.protocol import CallRecord, Generation
from sglang_repro.results.record import Spread

PERCENTILES = (50, 95, 99)


def first_token_at(call: CallRecord) -> float | None:
    """A `select` has its whole answer at once."""
    return call.reply.first_token_at if isinstance(call.reply, Generation) else call.finished_at


def time_to_first_token(call: CallRecord) -> float | None:
    return None if (first := first_token_at(call)) is None else first - call.started_at


def token_gaps(call: CallRecord) -> NDArray[np.float64]:
    """The seconds between a reply's tokens. Tokens that came together count as one."""
    return np.diff(np.asarray(call.reply.token_times if isinstance(call.reply, Generation) else (), float))


def inter_token_latency(calls: Iterable[CallRecord]) -> Spread:
    """With the longest gap, since one stall among a million tokens moves no percentile."""
    gaps = np.concatenate([np.empty(0), *map(token_gaps, calls)])
    return {**_spread(gaps), "max": float(gaps.max()) if len(gaps) else None}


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
    return _spread(np.array([sample for sample in samples if sample is not None], float))


def _spread(known: NDArray[np.float64]) -> Spread:
    names = ["mean", *(f"p{rank}" for rank in PERCENTILES)]
    if not len(known):
        return dict.fromkeys(names)
    return dict(zip(names, map(float, [known.mean(), *np.percentile(known, PERCENTILES)]), strict=True))
