"""The engine's core on virtual time. It takes a run of steps in which all only decode as one."""

import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sglang_repro.protocol import Span
from sglang_repro.runtime.core.engine_core import EngineCore, RequestOutput
from sglang_repro.runtime.core.lockstep import Ticket
from sglang_repro.runtime.core.loop import EngineLoop
from sglang_repro.runtime.profiling.recorder import Recorder
from sglang_repro.runtime.requests.request import Request
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, SamplerInput
from sglang_repro.runtime.simulation.clock import VirtualClock
from sglang_repro.runtime.simulation.deployment import Deployment
from sglang_repro.runtime.simulation.runner import TimedRunner

# A step's time is taken to grow evenly over a run. While requests wait, the scheduler looks again sooner.
SHORTEST_RUN, LONGEST_RUN, LONGEST_WHILE_WAITING = 2, 512, 16


class SimulatedCore(EngineCore):
    def __init__(self, deployment: Deployment, runner: TimedRunner, clock: VirtualClock) -> None:
        placement, factory = deployment.placement, deployment.options.scheduler_factory()
        make = partial(factory, placement.kv_tokens, placement.details["device"], clock, placement.layout)
        super().__init__(make, runner, clock)
        self._deployment, self._timed, self._virtual = deployment, runner, clock
        self.recorder: RunRecorder = RunRecorder(clock)
        self._arriving: list[tuple[float, int, Request[Any]]] = []
        """A heap, by when each reaches the scheduler."""
        self._numbers = itertools.count()
        self._stuck: tuple[int, int] | None = None
        """How many waited and ran, if the last step could admit nobody."""
        self._asleep: tuple[Ticket, Sequence[float]] | None = None

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self._arriving

    def add_request(self, request: Request[Any], sent_at: float | None = None) -> None:
        """`sent_at` may lie ahead, for a caller that steps by hand."""
        now, tokens = self._clock.now(), len(request.sequences[0].tokens)
        due = (now if sent_at is None else sent_at) + self._deployment.overheads.request_seconds(tokens)
        if due <= now:
            self._stuck = None
            super().add_request(request)
        else:
            heapq.heappush(self._arriving, (due, next(self._numbers), request))

    def abort(self, request: Request[Any]) -> None:
        self._arriving = sorted(one for one in self._arriving if one[2] is not request)
        super().abort(request)

    def reset(self) -> None:
        self._arriving = []
        super().reset()

    def interrupt(self) -> None:
        """From any thread: let the step in progress be the last of its run."""
        if asleep := self._asleep:
            ticket, ends = asleep
            self._virtual.bring_forward(
                ticket, ends[min(bisect_left(ends, self._clock.now()), len(ends) - 1)]
            )

    def step(self) -> list[RequestOutput]:
        arriving, scheduler = self._arriving, self._scheduler
        if arriving and arriving[0][0] > self._clock.now() and super().is_idle:
            self._virtual.work_until(arriving[0][0])
            return []
        while arriving and arriving[0][0] <= self._clock.now():
            self._stuck = None
            super().add_request(heapq.heappop(arriving)[2])
        if (count := self._steady_steps()) >= SHORTEST_RUN:
            self._decode_for(count)
            self._stuck = None
            return []
        before = len(scheduler.waiting), len(scheduler.running)
        self._stuck = before if scheduler.steady_steps() else None
        return super().step()

    def _steady_steps(self) -> int:
        scheduler = self._scheduler
        if self._refused or self.recorder.has_counters or not (most := scheduler.steady_steps()):
            return 0
        if waiting := len(scheduler.waiting):
            running = len(scheduler.running)
            if running != self._deployment.options.max_running:
                most = min(most, LONGEST_WHILE_WAITING) if self._stuck == (waiting, running) else 0
        return min(most, LONGEST_RUN, *(self._requests[one].plain_tokens for one in scheduler.running))

    def _decode_for(self, count: int) -> None:
        scheduler, started_at = self._scheduler, self._clock.now()
        first, last = self._decoding(0), self._decoding(count - 1)
        seconds = np.linspace(self._timed.seconds(first), self._timed.seconds(last), count)
        ends = (started_at + np.cumsum(seconds)).tolist()
        if self._arriving:
            del ends[bisect_left(ends, self._arriving[0][0]) + 1 :]
        self._asleep = (ticket := Ticket()), ends
        self._virtual.work_until(ends[-1], ticket)
        self._asleep = None
        del ends[bisect_right(ends, self._clock.now()) :]
        self.recorder.run(first, last, count, [started_at, *ends])
        scheduler.skip_steps(len(ends))
        for sequence in scheduler.running:
            self._requests[sequence].extend(self._timed.go_on(sequence, len(ends)), ends)

    def _decoding(self, steps_ahead: int) -> list[Chunk]:
        """For their costs alone."""
        starts = ((one.slots, len(one.slots) + steps_ahead) for one in self._scheduler.running)
        return [Chunk([0], start, slots, start, [SamplerInput(start)]) for slots, start in starts]


class RunRecorder(Recorder):
    @property
    def has_counters(self) -> bool:
        return self._spans is not None and self._stats is not None

    def run(self, first: Sequence[Chunk], last: Sequence[Chunk], planned: int, times: list[float]) -> None:
        """`last` would have been the last of the steps planned. `times` are around those that ran."""
        if self._spans is not None:
            works, size = np.linspace(self._demand(first), self._demand(last), planned).tolist(), len(first)
            self._spans += [
                Span("model", start, end, size, size, int(operations), int(read))
                for (start, end), (operations, read) in zip(itertools.pairwise(times), works, strict=False)
            ]


class SimulatedLoop(EngineLoop):
    _core: SimulatedCore

    def _send(self, command: Callable[[], None] | None) -> bool:
        with self._lock:
            if not self._stopped:
                self._core.interrupt()
            return super()._send(command)
