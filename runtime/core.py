"""The engine without its thread: calls go in, steps run, futures resolve."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from sglang_repro.protocol import Clock, Span
from sglang_repro.runtime.calls.base import Call
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.scheduling.step import Chunk, Reading, Runner

Step = dict[TokenSequence, Chunk]


class EngineCore:
    def __init__(self, make_scheduler: Callable[[], Scheduler], runner: Runner, clock: Clock) -> None:
        self._make_scheduler = make_scheduler
        self._scheduler = make_scheduler()
        self._runner = runner
        self._clock = clock
        self._calls: dict[TokenSequence, Call[Any]] = {}
        self._spans: list[Span] | None = None
        self._demand: Callable[[Sequence[Chunk]], tuple[int, int]]

    @property
    def idle(self) -> bool:
        return not self._calls

    def add(self, call: Call[Any]) -> None:
        if call.future.cancelled():  # While its constraint was being compiled.
            return
        try:
            call.start(self._scheduler)
        except Exception as error:
            fail(call, error)
            return
        self._calls.update(dict.fromkeys(call.sequences, call))
        try:
            for sequence in call.sequences:
                self._scheduler.add(sequence)
        except Exception as error:  # From a user's policy.
            self.fail_all(error)

    def cancel(self, call: Call[Any]) -> None:
        if self._withdraw(call):
            call.future.set_running_or_notify_cancel()

    def step(self) -> None:
        with self._timed("plan"):
            step = self._scheduler.plan()
        if not step:
            return
        chunks = list(step.values())
        with self._timed("model", chunks):
            readings = self._runner.run(chunks)
        with self._timed("absorb"):
            self._absorb(step, readings)

    def start_recording(self, demand: Callable[[Sequence[Chunk]], tuple[int, int]]) -> None:
        """`demand` gives the operations and bytes that a forward pass needs."""
        self._spans, self._demand = [], demand

    def stop_recording(self) -> list[Span]:
        spans, self._spans = self._spans, None
        return spans or []

    @contextmanager
    def _timed(self, name: Any, chunks: Sequence[Chunk] = ()) -> Iterator[None]:
        spans, started_at = self._spans, self._clock.now()
        yield
        if spans is not None:
            finished_at, tokens = self._clock.now(), sum(len(chunk.tokens) for chunk in chunks)
            demand = self._demand(chunks) if chunks else ()
            spans.append(Span(name, started_at, finished_at, tokens, len(chunks), *demand))

    def _absorb(self, step: Step, readings: list[list[Reading]]) -> None:
        now = self._clock.now()
        for (sequence, chunk), read in zip(step.items(), readings, strict=True):
            if (call := self._calls.get(sequence)) is None:
                continue
            try:
                if not call.absorb(sequence, chunk, read, now):
                    continue
            except Exception as error:  # From `on_progress`, or a constraint: the other calls go on.
                self._withdraw(call)
                fail(call, error)
                continue
            self._retire(sequence)
            if not any(other in self._calls for other in call.sequences):
                reply = call.reply()
                if call.future.set_running_or_notify_cancel():
                    call.future.set_result(reply)

    def fail_all(self, error: BaseException) -> None:
        """Start afresh: after a failed step, the index may name KV that was never computed."""
        calls, self._calls = dict.fromkeys(self._calls.values()), {}
        counts, self._scheduler = self._scheduler.counts, self._make_scheduler()
        self._scheduler.counts = counts
        for call in calls:
            fail(call, error)

    def flush_cache(self) -> None:
        index = self._scheduler.index
        index.evict(index.evictable_tokens)

    def stats(self) -> dict[str, int]:
        index = self._scheduler.index
        return {
            "kv_tokens": index.pool.capacity,
            "free_tokens": index.pool.free_tokens,
            "evictable_tokens": index.evictable_tokens,
            "running": len(self._scheduler.running),
            "waiting": len(self._scheduler.waiting),
            **asdict(self._scheduler.counts),
        }

    def _withdraw(self, call: Call[Any]) -> bool:
        """Returns whether any of the call was still here."""
        live = [sequence for sequence in call.sequences if sequence in self._calls]
        for sequence in live:
            self._retire(sequence)
        return bool(live)

    def _retire(self, sequence: TokenSequence) -> None:
        self._scheduler.remove(sequence)
        del self._calls[sequence]


def fail(call: Call[Any], error: BaseException) -> None:
    if call.future.set_running_or_notify_cancel():
        call.future.set_exception(error)
