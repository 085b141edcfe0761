"""Offers a system one rate of programs until it has settled, and judges whether it kept up."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from heapq import nlargest
from itertools import count
from statistics import fmean
from typing import Literal, cast

from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.data.workload import Workload
from sglang_repro.harness.load.arrivals import gaps_at_exactly
from sglang_repro.harness.load.backlog import has_backlog, wait_growth
from sglang_repro.harness.load.client_load import bottleneck
from sglang_repro.harness.load.driver import Outcome, Recorder, Repeat, outcome_of, run_repeat
from sglang_repro.harness.load.latency import latencies
from sglang_repro.harness.load.latency_target import Attainment
from sglang_repro.harness.load.open_loop import run_open_loop
from sglang_repro.harness.load.reply_checks import does_unequal_work
from sglang_repro.lang.run import ProgramRun
from sglang_repro.protocol import System
from sglang_repro.results.record import Step, Verdict

# The limit on programs in flight grows only while the system copes, so that no server is buried in a backlog.
IN_FLIGHT_LIMITS = (64, 256, 1024, 4096)
# The first programs find the system idle. A run lasts for this many latencies, so that starting and draining
# are a small part of it; but a latency counts for at most so many idle ones, or a backlog would prolong it.
IDLE_PROGRAMS, LATENCIES, MOST_SLOWDOWN = 4, 8, 4
# At a high rate, this many times `steady.programs` will do in place of `steady.seconds`.
PLENTY = 20
# Near saturation a queue takes long to build, so a long run has this many times the programs and seconds.
LONGER, LONG_LATENCIES = 10, 32
# A short run is enough if it would have kept to limits this many times tighter.
MARGIN = 4


class FixedRateLoad:
    """Makes the runs at fixed rates of one repeat. Each run starts with a flush of the cache."""

    def __init__(
        self, config: RunConfig, workload: Workload, backend: System, repeat: int, timeout_s: float | None
    ) -> None:
        self.config, self.workload, self.backend = config, workload, backend
        # Each run has other arrivals, so that one lucky draw cannot sway a whole search.
        self._seeds = random.Random(f"{config.seed} {repeat}")
        self._deadline = timeout_s and time.monotonic() + timeout_s
        self._is_warm = backend.info().details.get("cache") == "warm"
        self._limits: Sequence[int] = IN_FLIGHT_LIMITS

    def try_longest(self) -> tuple[Repeat, Step] | None:
        """Runs the programs with the longest calls alone. Returns the first that fails, as if too long."""
        sized = [task for task in self.workload.tasks if task.longest_call]
        for task in nlargest(IDLE_PROGRAMS, sized, key=lambda task: task.longest_call):
            repeat = run_repeat([task], self.backend, 1, "longest", self.config.frontend, (), self.left_s())
            if repeat.interrupted or repeat.outcomes[0].error:
                return repeat, self._step(0, "cut short" if repeat.interrupted else "failures", repeat)
        return None

    def run_until_sure(self, rate: float, known_throughput: float = 0) -> tuple[Repeat, list[Step]]:
        """A short run, and then a long one unless that failed, or passed with much to spare.

        Up to a throughput that the system is known to reach, no backlog can be building.
        """
        repeat, step = self.run(rate)
        if step["verdict"] != "ok" or self.is_always_long(rate):
            return repeat, [step]
        if self.has_much_room(repeat) and (rate <= known_throughput or wait_growth(repeat.outcomes) <= 0):
            return repeat, [step]
        repeat, confirmed = self.run(rate, is_long=True)
        return repeat, [{**step, "is_tentative": True}, confirmed]

    def has_much_room(self, repeat: Repeat) -> bool:
        return not Attainment(self.config.target, repeat.outcomes, 1 / MARGIN).is_missed()

    def least_programs(self, rate: float, *, is_long: bool) -> int:
        length = self.config.steady
        by_time = min(math.ceil(rate * length.seconds), PLENTY * length.programs)
        return max(len(self.workload.tasks), max(length.programs, by_time) * (LONGER if is_long else 1))

    def is_always_long(self, rate: float) -> bool:
        """Whether one pass through the workload is a long run already."""
        return self.least_programs(rate, is_long=True) == len(self.workload.tasks)

    def run(self, rate: float, *, is_long: bool = False) -> tuple[Repeat, Step]:
        """At rate 0, a few programs run one at a time."""
        before_s = math.inf
        # A long run follows one that the system coped with, and its queue strays further by chance.
        for limit in self._limits[is_long:] or self._limits:
            # A cache that cannot be flushed must not know the prompts of any earlier run either.
            first_pass = random.SystemRandom().randrange(10**6) if self._is_warm else 0
            seed = self._seeds.getrandbits(32)
            run = _Run(self, rate, limit, first_pass, seed, is_long or self.is_always_long(rate))
            repeat = run.play()
            verdict = self._verdict(run, repeat)
            if verdict != "client" or run.ended_by != "full":
                break
            if (waited_s := fmean(one.in_system_s for one in repeat.outcomes)) > 2.5 * before_s:
                verdict = "backlog"  # Four times as many in flight only waited longer.
                break
            before_s = waited_s
        if verdict == "ok" and not is_long:
            self._limits = IN_FLIGHT_LIMITS[IN_FLIGHT_LIMITS.index(limit) :]
        if rate and not repeat.interrupted:
            # The wait for the last to end is no part of it: one long pause would multiply the cost.
            ends = (one.started_at + one.in_system_s - repeat.started_at for one in repeat.outcomes)
            behind_s = 0 if verdict == "ok" else max(ends)
            repeat = replace(repeat, steady_s=max(len(repeat.outcomes) / rate, behind_s))
        return repeat, self._step(rate, verdict, repeat)

    def left_s(self) -> float | None:
        return self._deadline and self._deadline - time.monotonic()

    def _step(self, rate: float, verdict: Verdict, repeat: Repeat) -> Step:
        succeeded = [outcome for outcome in repeat.outcomes if not outcome.error]
        attained = Attainment(self.config.target, repeat.outcomes)
        is_judged = attained.requests and self.config.target.limits_requests
        return {
            "rate": rate,
            "verdict": verdict,
            "programs": len(repeat.outcomes),
            "programs_per_s": len(succeeded) / repeat.served_s if repeat.served_s else None,
            "attainment": attained.met / attained.requests if is_judged else None,
            **cast(Step, latencies(succeeded)),
        }

    def _verdict(self, run: "_Run", repeat: Repeat) -> Verdict:
        outcomes, target, is_full = repeat.outcomes, self.config.target, run.ended_by == "full"
        if repeat.interrupted:
            return "cut short"
        if any(outcome.error for outcome in outcomes) or repeat.work.get("lost_replicas"):
            return "failures"
        if does_unequal_work(repeat):
            return "unequal work"
        if not run.rate:  # So few can only show that the target is out of reach.
            lenient = replace(target, share=0.5)
            return "target" if all(Attainment(lenient, [one]).is_missed() for one in outcomes) else "ok"
        # Before it has settled, latency grows anyway as the batch fills, and a few misses may be luck.
        if has_backlog(outcomes, run.is_long) if run.has_settled else wait_growth(outcomes) > 1:
            verdict: Verdict = "backlog"
        elif run.ended_by == "misses" or Attainment(target, outcomes).is_missed(1 + is_full):
            verdict = "backlog" if is_full else "target"
        else:
            return "client" if is_full else "ok"
        return "client" if not is_full and bottleneck(repeat, run.limit) else verdict


class _Run:
    """Loops the workload at a rate, until that is enough, too many are in flight, or the target is lost."""

    def __init__(
        self, load: FixedRateLoad, rate: float, limit: int, first_pass: int, seed: int, is_long: bool
    ) -> None:
        self.rate, self.limit, self._load, self._first_pass = rate, limit, load, first_pass
        self.ended_by: Literal["enough", "full", "misses"] = "enough"
        self.has_settled = False
        self.is_long = is_long
        self._least = load.least_programs(rate, is_long=is_long)
        self._gaps = gaps_at_exactly(rate, self._least, seed, load.config.burstiness)
        self._recorder = Recorder(load.backend, load.config.frontend, load.config.profile)
        self._clock = load.backend.clock
        self._lock = threading.Lock()
        self._outcomes: dict[int, Outcome] = {}
        self._attained, self._latency_s, self._has_failed = Attainment(load.config.target), 0.0, False

    def play(self) -> Repeat:
        started_at, stop = self._recorder.begin(), None
        try:
            if self.rate:
                run_open_loop(self._arrivals(started_at), self._clock, self._load.left_s())
            else:
                for number in range(IDLE_PROGRAMS):
                    if not self._has_failed:
                        run_open_loop([self._prepared(number, None)], self._clock, self._load.left_s())
        except (KeyboardInterrupt, TimeoutError) as error:
            stop = error
        with self._lock:
            return self._recorder.end(self._outcomes, stop)

    def _arrivals(self, started_at: float) -> Iterator[tuple[ProgramRun, Callable[[], None]]]:
        due = started_at
        for number in count():
            prepared = self._prepared(number, due)
            self._clock.sleep(max(0.0, due - self._clock.now()))
            with self._lock:
                if self._is_over(number, due - started_at):
                    return
            yield prepared
            due += next(self._gaps)

    def _is_over(self, started: int, elapsed_s: float) -> bool:
        if ended := len(self._outcomes):
            firsts = map(self._outcomes.get, range(min(IDLE_PROGRAMS, started)))
            idle_s = fmean(one.latency_s if one else elapsed_s for one in firsts)
            self.has_settled = elapsed_s >= LATENCIES * idle_s
            if self._has_failed or self._attained.is_lost(max(self._least, started) / ended):
                self.ended_by = "misses"
                return True
            latency_s = min(max(self._latency_s / ended, idle_s), MOST_SLOWDOWN * idle_s)
            span = LONG_LATENCIES if self.is_long else LATENCIES
            if started >= self._least and elapsed_s >= span * latency_s:
                return True
        if started - ended >= self.limit:
            self.ended_by = "full"
        return self.ended_by == "full"

    def _prepared(self, number: int, due: float | None) -> tuple[ProgramRun, Callable[[], None]]:
        passes, place = divmod(number, len(tasks := self._load.workload.tasks))
        task = replace(tasks[place].in_pass(passes), cache_pass=self._first_pass + passes)
        run = self._recorder.prepare(task)
        return run, lambda: self._count(number, outcome_of(task, run, due))

    def _count(self, number: int, outcome: Outcome) -> None:
        with self._lock:
            self._outcomes[number] = outcome
            self._attained.add(outcome)
            self._latency_s += outcome.latency_s
            self._has_failed |= bool(outcome.error)
