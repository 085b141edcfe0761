"""Offers a system one rate of programs until it has settled, and judges whether it kept up."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from heapq import nlargest
from itertools import count
from statistics import fmean
from typing import Literal, cast

import numpy as np

from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.data.workload import Task, Workload
from sglang_repro.harness.load.arrivals import gaps_at_exactly
from sglang_repro.harness.load.cache_busting import Marked
from sglang_repro.harness.load.driver import Outcome, Recorder, Repeat, outcome_of, run_repeat
from sglang_repro.harness.load.latency_target import Target, time_to_first_token
from sglang_repro.harness.load.open_loop import run_open_loop
from sglang_repro.harness.measure.metrics import latencies, spread
from sglang_repro.harness.measure.warnings import bottleneck, does_unequal_work
from sglang_repro.lang.run import ProgramRun
from sglang_repro.protocol import System
from sglang_repro.results.record import Step, Verdict

# Room for programs in flight. It grows only while the system copes, so that no server is buried in a backlog.
ROOMS = (64, 256, 1024, 4096)
# The first programs find the system idle. A rate lasts for this many latencies, so that starting and draining
# are a small part of it; but a latency counts for at most so many idle ones, or a backlog would prolong it.
IDLE_PROGRAMS, LATENCIES, MOST_SLOWDOWN = 4, 8, 4
# At a high rate, this many times `steady.programs` will do in place of `steady.seconds`.
PLENTY = 20
# A system has fallen behind if its latency grows by this many seconds a second, beyond what noise explains.
MOST_LAG, STANDARD_ERRORS, RAMP_SHARE = 0.05, 3, 0.2
# Near saturation a queue takes long to build, so a rate is confirmed by a run with this many times the
# programs and seconds. That one lasts for more latencies too, and can tell a smaller lag.
LONGER, LONG_LATENCIES, MOST_LONG_LAG = 10, 32, 0.01


class SteadyLoad:
    """For one repeat of a measurement. Each offer starts with a flush."""

    def __init__(
        self, config: RunConfig, workload: Workload, backend: System, repeat: int, patience_s: float | None
    ) -> None:
        self.config, self.workload, self.backend = config, workload, backend
        self.seed = (
            config.seed + repeat
        )  # Other arrivals in each repeat, so that an interval covers luck too.
        self._deadline = patience_s and time.monotonic() + patience_s
        self._is_warm = backend.info().details.get("cache") == "warm"
        self._rooms: Sequence[int] = ROOMS

    def refusal(self) -> tuple[Repeat, Step] | None:
        """Tries the programs with the longest calls alone. Returns the first that fails, as if too long."""
        sized = [task for task in self.workload.tasks if task.longest_call]
        for task in nlargest(IDLE_PROGRAMS, sized, key=lambda task: task.longest_call):
            repeat = run_repeat(
                [task], self.backend, 1, "longest", self.config.frontend, (), self._patience_s()
            )
            if repeat.interrupted or repeat.outcomes[0].error:
                return repeat, self._judged(_Offer(self, 0, 1, 0), repeat)
        return None

    def is_clear(self, repeat: Repeat) -> bool:
        """Whether a short run was so far from its limits that a long one would keep to them too."""
        target = self.config.target
        halved = {name: limit / 2 for name in ("seconds", "ttft", "tpot") if (limit := getattr(target, name))}
        has_room = not _misses(replace(target, **halved), repeat.outcomes, 1 - target.share)
        return has_room and lag(repeat.outcomes) <= 0

    def offer(self, rate: float, *, is_long: bool = False) -> tuple[Repeat, Step]:
        """At rate 0, a few programs run one at a time."""
        before_s = math.inf
        # A long run follows one that the system coped with, and its queue strays further by chance.
        for room in self._rooms[is_long:] or self._rooms:
            # A cache that cannot be flushed must not know the prompts of any earlier offer either.
            offer = _Offer(self, rate, room, random.SystemRandom().randrange(10**6) * self._is_warm, is_long)
            repeat = offer.run(self._patience_s())
            step = self._judged(offer, repeat)
            if step["verdict"] != "client" or offer.ended_by != "full":
                break
            if (waited_s := fmean(one.in_system_s for one in repeat.outcomes)) > 2.5 * before_s:
                step["verdict"] = "backlog"  # Four times the room only made them wait longer.
                break
            before_s = waited_s
        if step["verdict"] == "ok" and not is_long:
            self._rooms = ROOMS[ROOMS.index(room) :]
        return repeat, step

    def _patience_s(self) -> float | None:
        return self._deadline and self._deadline - time.monotonic()

    def _judged(self, offer: "_Offer", repeat: Repeat) -> Step:
        succeeded = [outcome for outcome in repeat.outcomes if not outcome.error]
        met, judged = self.config.target.tally(repeat.outcomes)
        return {
            "rate": offer.rate,
            "verdict": self._verdict(offer, repeat),
            "programs": len(repeat.outcomes),
            "programs_per_s": len(succeeded) / repeat.duration_s if repeat.duration_s else None,
            "attainment": met / judged if judged and self.config.target.limits_requests else None,
            **cast(Step, latencies(succeeded)),
        }

    def _verdict(self, offer: "_Offer", repeat: Repeat) -> Verdict:
        outcomes, target, is_full = repeat.outcomes, self.config.target, offer.ended_by == "full"
        if repeat.interrupted:
            return "cut short"
        if any(outcome.error for outcome in outcomes):
            return "failures"
        if self.config.is_foreign and does_unequal_work(repeat):
            return "unequal work"
        if not offer.rate:  # So few can only show that the target is out of reach.
            return "target" if all(_misses(target, [one], 0.5) for one in outcomes) else "ok"
        # Before it has settled, latency grows anyway as the batch fills, and a few misses may be luck.
        if lag(outcomes) > (offer.most_lag if offer.has_settled else 1):
            verdict: Verdict = "backlog"
        elif offer.ended_by == "misses" or _misses(target, outcomes, (1 - target.share) * (1 + is_full)):
            verdict = "backlog" if is_full else "target"
        else:
            return "client" if is_full else "ok"
        return "client" if not is_full and bottleneck(repeat, offer.room) else verdict


def _misses(target: Target, outcomes: Sequence[Outcome], allowed: float) -> bool:
    met, judged = target.tally(outcomes)
    seconds = spread(target.samples(outcomes))[target.metric.partition(".")[2]]
    return (seconds or 0) > (target.seconds or math.inf) or judged - met > allowed * judged + 1e-9


def lag(outcomes: Sequence[Outcome]) -> float:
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


class _Offer:
    """Loops the workload at a rate, until that is enough, or the room is full, or the target is lost."""

    def __init__(
        self, load: SteadyLoad, rate: float, room: int, first_lap: int, is_long: bool = False
    ) -> None:
        self.rate, self.room, self._load, self._first_lap = rate, room, load, first_lap
        self.ended_by: Literal["enough", "full", "misses"] = "enough"
        self.has_settled = False
        self._recorder, self._clock = Recorder(load.backend, load.config.frontend), load.backend.clock
        self._lock = threading.Lock()
        self._outcomes: dict[int, Outcome] = {}
        self._latency_s, self._met, self._judged, self._has_failed = 0.0, 0, 0, False
        steady = load.config.steady
        by_time = min(math.ceil(rate * steady.seconds), PLENTY * steady.programs)
        self._least = max(
            len(load.workload.tasks), max(steady.programs, by_time) * (LONGER if is_long else 1)
        )
        self._latencies, self.most_lag = (LONG_LATENCIES, MOST_LONG_LAG) if is_long else (LATENCIES, MOST_LAG)

    def run(self, patience_s: float | None) -> Repeat:
        started_at, stop = self._recorder.begin(), None
        try:
            if self.rate:
                run_open_loop(self._arrivals(started_at), self._clock, patience_s)
            for number in range(IDLE_PROGRAMS * (not self.rate)):
                run_open_loop([self._prepared(number, None)], self._clock, patience_s)
        except (KeyboardInterrupt, TimeoutError) as error:
            stop = error
        with self._lock:
            return self._recorder.end(self._outcomes, stop)

    def _arrivals(self, started_at: float) -> Iterator[tuple[ProgramRun, Callable[[], None]]]:
        config, due = self._load.config, started_at
        gaps = gaps_at_exactly(self.rate, self._least, self._load.seed, config.burstiness)
        for number in count():
            prepared = self._prepared(number, due)
            self._clock.sleep(max(0.0, due - self._clock.now()))
            with self._lock:
                if self._is_over(number, due - started_at):
                    return
            yield prepared
            due += next(gaps)

    def _is_over(self, started: int, elapsed_s: float) -> bool:
        if ended := len(self._outcomes):
            firsts = map(self._outcomes.get, range(min(IDLE_PROGRAMS, started)))
            idle_s = fmean(one.finished_at - one.started_at if one else elapsed_s for one in firsts)
            self.has_settled = elapsed_s >= LATENCIES * idle_s
            calls = max(self._least, started) * self._judged / ended
            if (
                self._has_failed
                or self._judged - self._met > (1 - self._load.config.target.share) * calls + 1e-9
            ):
                self.ended_by = "misses"
                return True
            if started >= self._least and elapsed_s >= self._latencies * min(
                max(self._latency_s / ended, idle_s), MOST_SLOWDOWN * idle_s
            ):
                return True
        if started - ended >= self.room:
            self.ended_by = "full"
        return self.ended_by == "full"

    def _prepared(self, number: int, due: float | None) -> tuple[ProgramRun, Callable[[], None]]:
        workload, backend = self._load.workload, None
        laps, place = divmod(number, len(workload.tasks))
        task = workload.tasks[place]
        task = replace(task, id=f"{task.id} lap {laps + 1}") if laps else task
        if lap := self._first_lap + laps:
            backend = cast(System, Marked(self._recorder.witnessed, lap))
        run = self._recorder.prepare(task, backend)
        return run, partial(self._note, number, task, run, due)

    def _note(self, number: int, task: Task, run: ProgramRun, due: float | None) -> None:
        self._count(number, outcome_of(task, run, due))

    def _count(self, number: int, outcome: Outcome) -> None:
        met, judged = self._load.config.target.tally([outcome])
        with self._lock:
            self._outcomes[number] = outcome
            self._latency_s += outcome.finished_at - outcome.started_at
            self._met, self._judged = self._met + met, self._judged + judged
            self._has_failed |= bool(outcome.error)
