"""Plays one replica's share of a log on virtual time, until it is clear whether the targets are kept."""

import math
from typing import Any, NamedTuple

import numpy as np

from sglang_repro.runtime.simulation.clock import VirtualClock
from sglang_repro.runtime.simulation.core import SimulatedCore
from sglang_repro.runtime.simulation.deployment import Deployment
from sglang_repro.runtime.simulation.offered_traffic import Call, Traffic
from sglang_repro.runtime.simulation.runner import TimedRunner
from sglang_repro.runtime.simulation.timed_request import TimedRequest

# The calls so far are judged each time that their number has grown by a quarter.
FIRST_CALLS, ENOUGH_CALLS, MOST_CALLS = 200, 2800, 25_000
# A run lasts for this many conversations' lengths. Its first third, in which the load builds, is left out.
LIFETIMES = 4
# Over the root of the number of calls: a miss or a margin that is beyond chance, and so ends a run early.
# A log's own bursts are worse than random ones.
CLEAR_MISS, CLEAR_MISS_IF_TIMED, CLEAR_MARGIN = 2.5, 8, 8
# A replica is falling behind if a token's wait grows by this factor from one third of the run to the next,
# with more than a few calls in flight.
MOST_GROWTH, FEW_CALLS = 1.25, 4


class Targets(NamedTuple):
    ttft: float
    tpot: float
    share: float
    """Of the calls, which must keep both."""


class Outcome(NamedTuple):
    attainment: float
    ttft_s: float
    tpot_s: float
    """Both as the targets' share of the calls keeps them."""
    margin: float
    """Both targets could be tighter by this share."""
    hit_rate: float
    cold_ttft_s: float
    """The median of the first turns that found under half of their prompt in the cache."""
    is_falling_behind: bool

    @property
    def is_kept(self) -> bool:
        return self.margin >= 0 and not self.is_falling_behind


class _Sent(TimedRequest):
    def __init__(self, call: Call, sent_at: float, lap: int, shared: int | None, returns: int) -> None:
        """`shared` is what its conversation's first call found in the cache, and None in that call. Only that
        much is left each time that the conversation `returns` from a wait which outlasted the cache.
        """
        prompt = call.prompt()
        prompt[0] += lap << 40  # Laps share nothing, or a short log would soon be all hits.
        prompt[min(shared or 0, len(prompt) - 1)] += returns % 2**7 << 33
        super().__init__(prompt, call.output_tokens, sent_at)
        self.call, self.lap, self.shared, self.returns = call, lap, shared, returns

    def row(self, now: float) -> tuple[float, ...]:
        first, last = (self.token_times or [now])[0], (self.token_times or [now])[-1]
        counts = self.call.prompt_tokens, self.sequence.cached_tokens, self.call.output_tokens
        return self.sent_at, first - self.sent_at, last - first, *counts, self.shared is None


def play(deployment: Deployment, traffic: Traffic, replicas: int, targets: Targets) -> Outcome:
    clock, arrivals = VirtualClock(), traffic.arrivals(replicas)
    core = SimulatedCore(deployment, TimedRunner(deployment, clock), clock)
    pending: dict[object, _Sent] = {}
    rows: list[tuple[float, ...]] = []
    next_start, judged_at, written = 0.0, FIRST_CALLS, 0

    def send(request: _Sent) -> None:
        core.add_request(request, request.sent_at)
        pending[request] = request

    while True:
        while next_start <= clock.now():  # A run of steps ends at an arrival that the core knows of.
            next_start, call, lap = next(arrivals)
            send(_Sent(call, next_start, lap, shared=None, returns=0))
        for output in core.step():
            if output.error:
                raise output.error
            done, now = pending.pop(output.request), clock.now()
            rows.append(done.row(now))
            shared = done.sequence.cached_tokens if done.shared is None else done.shared
            written += done.call.prompt_tokens - done.sequence.cached_tokens + done.call.output_tokens
            turnover_s = deployment.kv_tokens * now / written
            for call in done.call.followers:
                # A wait that outlasts the cache is left out, or a run on a log of days would take days.
                due = max(now + call.think_s, done.sent_at + call.gap_s)
                is_evicted = due - now > turnover_s
                send(_Sent(call, now if is_evicted else due, done.lap, shared, done.returns + is_evicted))
        if len(rows) >= judged_at:
            now, judged_at = clock.now(), judged_at * 5 // 4
            waiting = (one for one in pending.values() if not one.token_times)
            overdue = [one.row(now) for one in waiting if now - one.sent_at > targets.ttft]
            outcome = _judged(table := np.array(rows + overdue), now, targets)
            if _is_decided(outcome, table, now, turnover_s, traffic, targets):
                return outcome


def _is_decided(
    outcome: Outcome, table: Any, now: float, turnover_s: float, traffic: Traffic, targets: Targets
) -> bool:
    calls, is_enough = len(table), len(table) >= ENOUGH_CALLS
    chance = (CLEAR_MISS_IF_TIMED if traffic.span_s else CLEAR_MISS) / math.sqrt(calls)
    # The load only grows as it settles, so a miss need not wait for that.
    if outcome.attainment < targets.share - (0 if is_enough else chance):
        return True
    latency_s = float(np.mean(table[:, 1] + table[:, 2]))
    waits = (max(one.think_s, one.gap_s - latency_s) for one in traffic.calls)
    busy_s = sum(latency_s + wait * (wait <= turnover_s) for wait in waits)
    if now < LIFETIMES * busy_s / len(traffic.conversations):
        return outcome.is_falling_behind and calls > MOST_CALLS
    is_clear = outcome.is_kept and outcome.margin > CLEAR_MARGIN / math.sqrt(calls)
    return is_enough or (is_clear and calls >= len(traffic.calls))


def _judged(table: Any, now: float, targets: Targets) -> Outcome:
    sent_at, ttft, decoding, prompt, cached, outputs, is_first = table.T
    latency, tpot = ttft + decoding, decoding / np.maximum(outputs - 1, 1)
    tightness = np.maximum(ttft / targets.ttft, tpot / targets.tpot)
    early, middle = np.quantile(sent_at, [1 / 3, 2 / 3], method="lower")
    kept, hits = sent_at >= early, np.where(is_first, cached / prompt, np.inf)
    is_cold = hits <= max(0.5, hits.min())
    earlier, later = (
        latency[third].sum() / outputs[third].sum()
        for third in (kept & (sent_at <= middle), sent_at >= middle)
    )

    def within(values: Any) -> float:
        return float(np.quantile(values, targets.share, method="inverted_cdf"))

    return Outcome(
        float(np.mean(tightness[kept] <= 1)),
        within(ttft[kept]),
        within(tpot[kept]),
        1 - within(tightness[kept]),
        float(cached[kept].sum() / prompt[kept].sum()),
        float(np.median(ttft[is_cold])),
        bool(later > MOST_GROWTH * earlier and latency[sent_at >= middle].sum() > FEW_CALLS * (now - middle)),
    )
