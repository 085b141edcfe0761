"""Drives a system: a warm-up, then repeats that each start with a cold cache."""

import random
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, cast

from PIL import Image

from sglang_repro.harness.workload import Task, exactly
from sglang_repro.lang.interpreter import Environment
from sglang_repro.lang.primitives import assistant, gen, image, select, user
from sglang_repro.lang.program import function
from sglang_repro.lang.run import ProgramRun, run_all
from sglang_repro.lang.settings import Frontend
from sglang_repro.lang.state import ProgramState
from sglang_repro.progress import program_progress
from sglang_repro.protocol import (
    Backend,
    BackendError,
    CallRecord,
    GenerateRequest,
    Generation,
    OnProgress,
    SamplingParams,
    Scores,
    Span,
    Unsupported,
)
from sglang_repro.results.record import ErrorKind

WARM_UP_PROGRAMS = 4


@dataclass(frozen=True)
class Outcome:
    task: Task
    variables: dict[str, Any]
    calls: Sequence[CallRecord]
    started_at: float
    finished_at: float
    error: str | None
    error_kind: ErrorKind | None = None


@dataclass(frozen=True)
class Repeat:
    outcomes: list[Outcome]
    """Of the programs that ended, in the workload's order."""
    started_at: float
    interrupted: bool
    work: Mapping[str, int]
    """How far each of the system's own counts moved."""
    seconds_in: Mapping[str, float] = field(default_factory=dict)
    spans: Sequence[Span] = ()
    timed_out: bool = False
    """It was interrupted by its time cap, and not by the user."""
    asked: Sequence[tuple[SamplingParams, Future[Generation]]] = ()
    late_s: Sequence[float] = ()
    """How long after it was due each program started."""
    cpu_s: float = 0.0
    """Of this process."""

    @property
    def duration_s(self) -> float:
        return max((one.finished_at for one in self.outcomes), default=self.started_at) - self.started_at


class _Witness:
    """Stands before a system, and keeps what each call asked for, to be held against its reply later."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.asked: list[tuple[SamplingParams, Future[Generation]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        call = self._backend.submit_generate(request, on_progress)
        if request.sampling.is_constrained or not request.lookahead:  # Speculation writes more on purpose.
            self.asked.append((request.sampling, call))
        return call


@function
def _warm_up(s: ProgramState, number: int, needs: frozenset[str]) -> None:
    if "images" in needs:
        s += user(image(Image.new("RGB", (64, 48), "teal")) + f"Is this number {number}?")
        s += assistant(gen(**exactly(4)))
        return
    s += "Counting upwards: " + ", ".join(map(str, range(32))) + f". Then comes {number}"
    s += gen(**exactly(4))
    if "regex" in needs:  # Before the select, which not every server can do.
        s += gen(max_tokens=8, temperature=0, regex=r", like [0-9]\.")
    s += "\nThat number is" + select(choices=[" an odd one", " an even one"])


def warm_up(
    backend: Backend, concurrency: int, needs: frozenset[str], patience_s: float | None = None
) -> bool:
    """Touch the code paths with text that no workload has. A failure shows in the repeats, if it matters.

    Returns whether it ended in time.
    """
    runs = [_warm_up.prepare([number, needs], {}, Environment(backend)) for number in range(WARM_UP_PROGRAMS)]
    try:
        run_all(runs, backend.clock, concurrency, lambda _: None, (), patience_s)
    except TimeoutError:
        return False
    return True


def poisson_offsets(count: int, rate: float, seed: int) -> list[float]:
    """When each program is due. The same in every repeat, and for every system."""
    rng = random.Random(seed)
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def run_repeat(
    tasks: Sequence[Task],
    backend: Backend,
    concurrency: int,
    label: str,
    frontend: Frontend | None = None,
    offsets: Sequence[float] = (),
    patience_s: float | None = None,
) -> Repeat:
    """Ctrl-C or the end of its patience ends the repeat early, and it returns what had finished."""
    witness = _Witness(backend)
    environment = Environment(cast(Backend, witness), frontend=frontend or Frontend())
    runs = [task.program.prepare((), task.arguments, replace(environment, calls=[])) for task in tasks]
    backend.flush_cache()
    before, seconds_before, retried_before = backend.stats(), backend.timings(), backend.count_retries()
    finished: list[int] = []
    interrupted = timed_out = False
    stop_recording = backend.record_steps()
    with program_progress(label, len(runs)) as advance:

        def on_finish(index: int) -> None:
            finished.append(index)
            advance()

        started_at, cpu_before = backend.clock.now(), time.process_time()
        due = [started_at + offset for offset in offsets]
        try:
            run_all(runs, backend.clock, concurrency, on_finish, due, patience_s)
        except (KeyboardInterrupt, TimeoutError) as stop:
            interrupted, timed_out = True, isinstance(stop, TimeoutError)
    cpu_s = time.process_time() - cpu_before
    late_s = [runs[index].started_at - due[index] for index in finished if due]
    for run, due_at in zip(runs, due, strict=False):
        run.started_at = due_at  # A late start is part of the latency.
    outcomes = [_outcome(tasks[index], runs[index]) for index in sorted(finished)]
    # After an interrupt the counts include unfinished programs' work, and asking would wait for a step.
    work = (
        {}
        if interrupted
        else {name: n - before[name] for name, n in backend.stats().items() if name in before}
    )
    if (retried := backend.count_retries()) is not None:
        work.setdefault("retried_calls", retried - (retried_before or 0))
    seconds_in = {part: seconds - seconds_before[part] for part, seconds in backend.timings().items()}
    spans = [] if interrupted else stop_recording()
    return Repeat(
        outcomes, started_at, interrupted, work, seconds_in, spans, timed_out, witness.asked, late_s, cpu_s
    )


def _outcome(task: Task, run: ProgramRun) -> Outcome:
    error = None if run.error is None else f"{type(run.error).__name__}: {run.error}"
    # What speculation cut from an earlier reply was no call.
    calls = [c for c in run.environment.calls or () if isinstance(c.reply, Scores) or not c.reply.speculated]
    return Outcome(task, run.variables, calls, run.started_at, run.finished_at, error, _kind(run.error))


def _kind(error: BaseException | None) -> ErrorKind | None:
    if isinstance(error, Unsupported):
        return "unsupported"
    return "backend" if isinstance(error, BackendError) else None if error is None else "other"
