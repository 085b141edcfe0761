"""The engine's core on virtual time. It takes a run of steps in which all only decode as one."""

import heapq
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sglang_repro.protocol import Span
from sglang_repro.runtime.core.engine_core import EngineCore, RequestOutput
from sglang_repro.runtime.core.lockstep import Ticket
from sglang_repro.runtime.core.loop import EngineLoop
from sglang_repro.runtime.profiling.recorder import Recorder
from sglang_repro.runtime.requests.request import Request
from sglang_repro.runtime.scheduling.schedule_batch import BatchOutput, Chunk, SamplerInput
from sglang_repro.runtime.scheduling.scheduler import ScheduleBatch
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.simulation.clock import VirtualClock
from sglang_repro.runtime.simulation.deployment import Deployment
from sglang_repro.runtime.simulation.runner import TimedRunner

# A step's time is taken to grow evenly over a run. While requests wait, the scheduler looks again sooner.
SHORTEST_RUN, LONGEST_RUN, LONGEST_WHILE_WAITING = 2, 512, 16
LARGEST_AUDITED_POOL = 100_000


@dataclass(slots=True)
class _Unseen:
    """Tokens that cannot end a sequence, which its request therefore gets all at once."""

    count: int
    times: list[float]


class SimulatedCore(EngineCore):
    def __init__(self, deployment: Deployment, runner: TimedRunner, clock: VirtualClock) -> None:
        placement, factory = deployment.placement, deployment.options.scheduler_factory()
        make = partial(factory, placement.kv_tokens, placement.details["device"], clock, placement.layout)
        super().__init__(make, runner, clock)
        self._scheduler.index.pool.audits = placement.kv_tokens <= LARGEST_AUDITED_POOL
        self._deployment, self._timed, self._virtual = deployment, runner, clock
        self.recorder: RunRecorder = RunRecorder(clock)
        self._arriving: list[tuple[float, int, Request[Any]]] = []
        """A heap, by when each reaches the scheduler."""
        self._numbers = itertools.count()
        self._stuck: tuple[int, int] | None = None
        """How many waited and ran, if the last step could admit nobody."""
        self._unseen: dict[TokenSequence, _Unseen] = {}
        self._has_finished, self._resumes_at = False, 0.0
        self._asleep: tuple[Ticket, Sequence[float]] | None = None

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self._arriving

    @property
    def forward_passes(self) -> int:
        return self._scheduler.counts.forward_passes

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
        self._arriving, self._unseen = [], {}
        super().reset()

    def interrupt(self) -> None:
        """From any thread: let the step in progress be the last of its run."""
        if asleep := self._asleep:
            ticket, ends = asleep
            if (step := bisect_left(ends, self._clock.now())) < len(ends) - 1:
                self._virtual.bring_forward(ticket, ends[step])

    def step(self) -> list[RequestOutput]:
        if self._resumes_at > self._clock.now():
            self._virtual.work_until(self._resumes_at)
            return []
        outputs = self._step()
        if self._has_finished and not self._scheduler.steps_until_admission:
            self._has_finished, self._resumes_at = False, self._clock.now() + self._deployment.pause_s
        return outputs

    def _step(self) -> list[RequestOutput]:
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
        is_tried = scheduler.waiting and scheduler.steady_steps()
        self._stuck = (len(scheduler.waiting), len(scheduler.running)) if is_tried else None
        return super().step()

    def _process_outputs(self, batch: ScheduleBatch, sampled: BatchOutput) -> list[RequestOutput]:
        now, watched, their_outputs = self._clock.now(), {}, []
        for (sequence, chunk), own in zip(batch.items(), sampled, strict=True):
            if own and (unseen := self._unseen.get(sequence)):
                self._add_unseen(sequence, unseen, [own[0].token or 0], [now])
            else:
                watched[sequence] = chunk
                their_outputs.append(own)
        outputs = super()._process_outputs(watched, their_outputs)
        for sequence in watched:
            request = self._requests.get(sequence)
            if request and sequence not in self._unseen and (count := request.plain_tokens):
                self._unseen[sequence] = _Unseen(count, [])
        return outputs

    def _add_unseen(
        self, sequence: TokenSequence, unseen: _Unseen, tokens: list[int], times: list[float]
    ) -> None:
        sequence.tokens += tokens
        unseen.times += times
        if len(unseen.times) == unseen.count:
            del self._unseen[sequence]
            tokens, sequence.tokens[-unseen.count :] = sequence.tokens[-unseen.count :], []
            self._requests[sequence].extend(tokens, unseen.times)

    def _retire(self, sequence: TokenSequence) -> None:
        self._unseen.pop(sequence, None)
        self._has_finished = True
        super()._retire(sequence)

    def _steady_steps(self) -> int:
        scheduler, unseen = self._scheduler, self._unseen
        if self._refused or self.recorder.has_counters or not unseen.keys() >= scheduler.running.keys():
            return 0
        most, waiting, running = scheduler.steady_steps(), len(scheduler.waiting), len(scheduler.running)
        if self._deployment.options.decode_steps > 1 and (waiting or self._has_finished):
            most = min(most, scheduler.steps_until_admission)
        elif waiting and running != self._deployment.options.max_running:
            most = min(most, LONGEST_WHILE_WAITING) if self._stuck == (waiting, running) else 0
        plain = (unseen[one].count - len(unseen[one].times) for one in scheduler.running)
        return most and min(most, LONGEST_RUN, *plain)

    def _decode_for(self, count: int) -> None:
        scheduler, started_at = self._scheduler, self._clock.now()
        first, last = self._decoding(0), self._decoding(count - 1)
        seconds = _evenly(self._timed.seconds(first), self._timed.seconds(last), count)
        _, *ends = itertools.accumulate(seconds, initial=started_at)
        if self._arriving:
            del ends[bisect_left(ends, self._arriving[0][0]) + 1 :]
        self._asleep = (ticket := Ticket()), ends
        self._virtual.work_until(ends[-1], ticket)
        self._asleep = None
        del ends[bisect_right(ends, self._clock.now()) :]
        self.recorder.run(first, last, count, [started_at, *ends])
        scheduler.skip_steps(len(ends))
        for sequence in scheduler.running:
            self._add_unseen(sequence, self._unseen[sequence], self._timed.go_on(sequence, len(ends)), ends)

    def _decoding(self, steps_ahead: int) -> list[Chunk]:
        """The chunks of a later decoding step. They are only costed, and never run."""
        starts = ((one.slots, len(one.slots) + steps_ahead) for one in self._scheduler.running)
        return [Chunk([0], start, slots, start, [SamplerInput(start)]) for slots, start in starts]


class RunRecorder(Recorder):
    @property
    def has_counters(self) -> bool:
        return self._spans is not None and self._stats is not None

    def run(self, first: Sequence[Chunk], last: Sequence[Chunk], planned: int, times: list[float]) -> None:
        """`last` would have been the last of the steps planned. `times` are around those that ran."""
        if self._spans is not None:
            size, ends = len(first), zip(self._demand(first), self._demand(last), strict=True)
            works = (_evenly(*both, planned) for both in ends)
            self._spans += [
                Span("model", start, end, size, size, int(operations), int(read))
                for (start, end), operations, read in zip(itertools.pairwise(times), *works, strict=False)
            ]


def _evenly(first: float, last: float, count: int) -> Iterator[float]:
    return itertools.islice(itertools.count(first, (last - first) / (count - 1)), count)


class SimulatedLoop(EngineLoop):
    _core: SimulatedCore

    def _send(self, command: Callable[[], None] | None) -> bool:
        with self._lock:
            if not self._stopped:
                self._core.interrupt()
            return super()._send(command)
