"""Finds whether a system is falling behind its load, from how waits grow during a run."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from sglang_repro.harness.load.driver import Outcome
from sglang_repro.harness.load.latency import time_to_first_token

# A system has fallen behind if its waits grow by this many seconds a second.
MOST_GROWTH, MOST_GROWTH_IF_LONG = 0.05, 0.01
# Waits grow anyway at the start of a run, so this share of it is left out.
RAMP_SHARE = 0.2
# Growth within this many standard errors is taken for noise.
STANDARD_ERRORS = 3


def has_backlog(outcomes: Sequence[Outcome], is_long: bool) -> bool:
    """A long run can tell a slower growth. But near saturation a stable queue strays for long enough to
    look like that, so the queue must also have stopped emptying.
    """
    if not is_long:
        return wait_growth(outcomes) > MOST_GROWTH
    return min(wait_growth(outcomes), _queue_growth(outcomes)) > MOST_GROWTH_IF_LONG


def _queue_growth(outcomes: Sequence[Outcome]) -> float:
    """By how much the fewest programs in flight rose with each arrival, from the first half to the end."""
    ends = np.sort([one.finished_at for one in outcomes])
    in_flight = np.arange(len(outcomes)) - np.searchsorted(ends, [one.started_at for one in outcomes])
    ramp = math.ceil(RAMP_SHARE * len(outcomes))
    early, late = in_flight[ramp : len(outcomes) // 2], in_flight[-ramp:]
    return float(late.min() - early.min()) / (len(outcomes) - 2 * ramp) if len(early) else 0


def wait_growth(outcomes: Sequence[Outcome]) -> float:
    """The least by which a program's wait grows each second. It is offered over completed load, less one."""
    begin, end = outcomes[0].started_at, outcomes[-1].started_at
    begin += RAMP_SHARE * (end - begin)
    calls = [call for outcome in outcomes for call in outcome.calls]
    in_series = sum(one.in_system_s for one in outcomes) / (
        fmean([call.finished_at - call.started_at for call in calls] or [0]) * len(outcomes) or 1
    )
    calls = [call for call in calls if begin <= call.started_at <= end]
    # A queue shows in the first token, and a batch that keeps growing in the whole call.
    firsts = [(call.started_at, first) for call in calls if (first := time_to_first_token(call)) is not None]
    wholes = [(call.started_at, call.finished_at - call.started_at) for call in calls]
    programs = [(one.started_at, one.in_system_s) for one in outcomes if one.started_at >= begin]
    return max(_least_slope(programs), in_series * _least_slope(firsts), in_series * _least_slope(wholes))


def _least_slope(points: Sequence[tuple[float, float]]) -> float:
    if len({at for at, _ in points}) < 8:
        return 0
    times, waits = (np.array(points) - points[0]).T
    (slope, _), covariance = np.polyfit(times, waits, 1, cov=True)
    return float(slope - STANDARD_ERRORS * math.sqrt(covariance[0, 0]))
