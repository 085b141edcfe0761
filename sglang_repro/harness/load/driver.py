"""Runs one repeat of a workload on a system, from a cold cache, and records what happened."""

import time
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, cast

from sglang_repro.harness.data.workload import Task
from sglang_repro.harness.load.cache_busting import CacheBuster
from sglang_repro.harness.load.wrapper import SystemWrapper
from sglang_repro.lang.interpreter import Environment
from sglang_repro.lang.run import ProgramRun, run_all
from sglang_repro.lang.settings import Frontend
from sglang_repro.progress import program_progress
from sglang_repro.protocol import (
    BackendError,
    CallRecord,
    GenerateRequest,
    Generation,
    OnProgress,
    SamplingParams,
    Scores,
    Span,
    System,
    Unsupported,
    finished,
)
from sglang_repro.results.record import ErrorKind

LONG_PROMPT = 512


@dataclass(frozen=True)
class Outcome:
    task: Task
    variables: dict[str, Any]
    calls: Sequence[CallRecord]
    started_at: float
    finished_at: float
    error: str | None
    error_kind: ErrorKind | None = None
    late_s: float | None = None
    """How long after it was due it started."""

    @property
    def latency_s(self) -> float:
        return self.finished_at - self.started_at

    @property
    def in_system_s(self) -> float:
        """The time in which it was waiting for the system, and not in a pause of its own."""
        seconds, covered_to = self.late_s or 0.0, self.started_at
        for call in sorted(self.calls, key=lambda call: call.started_at):
            seconds += max(0.0, call.finished_at - max(call.started_at, covered_to))
            covered_to = max(covered_to, call.finished_at)
        return seconds

    @property
    def tenant(self) -> str | None:
        return next((call.origin.tenant for call in self.calls if call.origin.tenant), self.task.tenant)


@dataclass(frozen=True)
class Repeat:
    outcomes: list[Outcome]
    """One for each program that ended, in the workload's order."""
    started_at: float
    interrupted: bool
    work: Mapping[str, int]
    """How far each of the system's own counts moved."""
    seconds_in: Mapping[str, float] = field(default_factory=dict)
    spans: Sequence[Span] = ()
    timed_out: bool = False
    """It was interrupted by its time cap, and not by the user."""
    asked: Sequence[tuple[SamplingParams, Future[Generation]]] = ()
    """Each call's settings and reply, unless the system is our own engine."""
    cpu_s: float = 0.0
    """The CPU time that this process used."""
    server_samples: Sequence[Mapping[str, float | None]] = ()
    """What a server's /metrics said, each with the time `at` which it did."""
    steady_s: float | None = None
    """For a looped load: how long its programs would take of one that never ends."""

    @property
    def duration_s(self) -> float:
        return max((one.finished_at for one in self.outcomes), default=self.started_at) - self.started_at

    @property
    def served_s(self) -> float:
        """The time that rates and costs are over."""
        return self.steady_s or self.duration_s

    @property
    def passes(self) -> list[Span]:
        """The forward passes. Those of replicas overlap in time, so they are left out."""
        has_replicas = "calls_on_replica_0" in self.work
        return [] if has_replicas else [span for span in self.spans if span.name == "model"]


class _CallLog(SystemWrapper):
    """Keeps what each call asked for, so that its reply can be checked later."""

    def __init__(self, wrapped: System) -> None:
        super().__init__(wrapped)
        self.asked: list[tuple[SamplingParams, Future[Generation]]] = []

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        call: Future[Generation] = self.wrapped.submit_generate(request, on_progress)
        if request.sampling.is_constrained or not request.lookahead:  # Speculation writes more on purpose.
            call.add_done_callback(partial(self._keep, request.sampling))
        return call

    def _keep(self, sampling: SamplingParams, call: Future[Generation]) -> None:
        if not call.cancelled() and not call.exception():
            call = finished(replace(call.result(), prompt_ids=None))
        self.asked.append((sampling, call))


class _PackedCalls(list[CallRecord]):
    """The optimum needs every prompt's ids. As tuples, a long trace's would fill the memory."""

    def append(self, call: CallRecord) -> None:
        if isinstance(reply := call.reply, Generation) and len(reply.prompt_ids or ()) > LONG_PROMPT:
            with suppress(OverflowError):  # An image's hash stands among them.
                ids = cast(tuple[int, ...], array("I", reply.prompt_ids or ()))
                call = replace(call, reply=replace(reply, prompt_ids=ids))
        super().append(call)


class Recorder:
    """One repeat's programs, from the flush of the cache to the record of what they did."""

    def __init__(self, backend: System, frontend: Frontend | None, profile: bool = False) -> None:
        self._log, self._frontend, self._profile = _CallLog(backend), frontend or Frontend(), profile
        self.backend = backend if backend.is_own_engine else cast(System, self._log)

    def prepare(self, task: Task) -> ProgramRun:
        backend: Any = CacheBuster(self.backend, task.cache_pass) if task.cache_pass else self.backend
        settings = {"tenant": task.tenant} if task.tenant else {}
        environment = Environment(backend, settings, self._frontend, calls=_PackedCalls(), program=task.id)
        return task.program.prepare((), task.arguments, environment)

    def begin(self) -> float:
        backend = self.backend
        backend.flush_cache()
        self._stats, self._timings = backend.stats(), backend.timings()
        self._retried = backend.count_retries()
        self._stop_recording = backend.record_timeline() if self._profile else backend.record_steps()
        self._started_at, self._cpu_s = backend.clock.now(), time.process_time()
        return self._started_at

    def end(self, outcomes: Mapping[int, Outcome], stop: BaseException | None) -> Repeat:
        """`outcomes` are by their place in the workload, and `stop` is what interrupted it."""
        backend, cpu_s = self.backend, time.process_time() - self._cpu_s
        before = {**self._stats, "lost_replicas": 0}  # One that was lost earlier is missing from this too.
        # After an interrupt the counts include unfinished programs' work, and asking would wait for a step.
        after = {} if stop else backend.stats()
        work = {name: count - before[name] for name, count in after.items() if name in before}
        if (retried := backend.count_retries()) is not None:
            work.setdefault("retried_calls", retried - (self._retried or 0))
        return Repeat(
            [outcomes[index] for index in sorted(outcomes)],
            self._started_at,
            stop is not None,
            work,
            {part: seconds - self._timings[part] for part, seconds in backend.timings().items()},
            [] if stop else self._stop_recording(),
            isinstance(stop, TimeoutError),
            self._log.asked,
            cpu_s,
        )


def run_repeat(
    tasks: Sequence[Task],
    backend: System,
    concurrency: int,
    label: str,
    frontend: Frontend | None = None,
    offsets: Sequence[float] = (),
    timeout_s: float | None = None,
    profile: bool = False,
    *,
    batches: bool = False,
) -> Repeat:
    """Ctrl-C or the time-out ends the repeat early, and it returns what had finished.

    With `batches`, neighbours whose ids agree up to the slash are a batch, which waits for the last to end.
    """
    recorder = Recorder(backend, frontend, profile)
    runs = list(map(recorder.prepare, tasks))
    spent = ProgramRun(lambda _: None, Environment(backend, program="spent"))
    outcomes: dict[int, Outcome] = {}
    stop = None
    with program_progress(label, len(runs)) as advance:

        def on_finish(batch: Sequence[int], place: int) -> None:
            index = batch[place]
            outcomes[index] = outcome_of(tasks[index], runs[index], due[index] if due else None)
            runs[index] = spent  # Its state has its last prompt, and a trace's prompts would fill the memory.
            advance()

        started_at, began_at = recorder.begin(), time.monotonic()
        due = [started_at + offset for offset in offsets]
        try:
            for batch in _batches(tasks) if batches else [range(len(tasks))]:
                if batches and len(batch) > 1:
                    arguments = [tasks[index].arguments for index in batch]
                    tasks[batch[0]].program.cache_prefix(runs[batch[0]].environment, arguments)
                own = [runs[index] for index in batch] if batches else runs
                left_s = timeout_s and timeout_s - (time.monotonic() - began_at)
                run_all(own, backend.clock, concurrency, partial(on_finish, batch), due, left_s)
        except (KeyboardInterrupt, TimeoutError) as error:
            stop = error
    return recorder.end(outcomes, stop)


def _batches(tasks: Sequence[Task]) -> list[Sequence[int]]:
    groups = groupby(range(len(tasks)), lambda index: tasks[index].id.partition("/")[0])
    return [list(indexes) for _, indexes in groups]


def outcome_of(task: Task, run: ProgramRun, due: float | None) -> Outcome:
    """Its latency counts from when it was `due`, so a late start is part of it."""
    error = None if run.error is None else f"{type(run.error).__name__}: {run.error}"
    # What speculation cut from an earlier reply was no call.
    calls = [c for c in run.environment.calls or () if isinstance(c.reply, Scores) or not c.reply.speculated]
    started_at, late_s = (run.started_at, None) if due is None else (due, max(0.0, run.started_at - due))
    return Outcome(task, run.variables, calls, started_at, run.finished_at, error, _kind(run.error), late_s)


def _kind(error: BaseException | None) -> ErrorKind | None:
    if isinstance(error, Unsupported):
        return "unsupported"
    return "backend" if isinstance(error, BackendError) else None if error is None else "other"
