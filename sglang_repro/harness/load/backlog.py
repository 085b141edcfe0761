"""Finds whether a system is falling behind its load."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from sglang_repro.harness.load.driver import Outcome
from sglang_repro.harness.load.latency import time_to_first_token

# In a short run, a system has fallen behind if its waits grow by this many seconds a second.
MOST_WAIT_GROWTH = 0.05
# After a long run, a queue of under this share of its programs is no backlog.
LEAST_SHARE_LEFT = 0.005
# Closer to saturation than this, even a long run is too short to show the queue that would build.
HEADROOM = 1.015
# Waits grow anyway at the start of a run, so this share of it is left out.
RAMP_SHARE = 0.2
# Growth within this many standard errors is taken for noise.
STANDARD_ERRORS = 3


def has_backlog(outcomes: Sequence[Outcome], is_long: bool) -> bool:
    return _is_saturated(outcomes) if is_long else wait_growth(outcomes) > MOST_WAIT_GROWTH


def _is_saturated(outcomes: Sequence[Outcome]) -> bool:
    """Whether a queue is left at the end, and even its busier half of the time could not outpace the rate.

    A fitted slope will not do: near saturation, a stable queue strays by chance for long enough to fool it.
    """
    starts = np.array([one.started_at for one in outcomes])
    ends = np.sort([one.finished_at for one in outcomes])
    if not (loaded := int(np.searchsorted(ends[:-1], starts[-1]))):
        return False
    in_flight = np.searchsorted(starts, ends[:loaded]) - np.arange(loaded)
    gaps = np.diff(ends)[:loaded][in_flight >= np.median(in_flight)]
    calm = np.percentile(in_flight, 2)
    left = in_flight[-1] - calm - STANDARD_ERRORS * math.sqrt(max(calm, 0))
    return bool(left > LEAST_SHARE_LEFT * len(outcomes) and HEADROOM * gaps.mean() > np.diff(starts).mean())


def wait_growth(outcomes: Sequence[Outcome]) -> float:
    """A lower bound on how much a program's wait grows each second: offered / completed load - 1."""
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
