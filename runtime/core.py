"""The engine without its thread: calls go in, steps run, futures resolve."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from sglang_repro.protocol import Clock
from sglang_repro.runtime.calls.base import Call
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.scheduling.step import Runner


class EngineCore:
    def __init__(self, make_scheduler: Callable[[], Scheduler], runner: Runner, clock: Clock) -> None:
        self._make_scheduler = make_scheduler
        self._scheduler = make_scheduler()
        self._runner = runner
        self._clock = clock
        self._calls: dict[TokenSequence, Call[Any]] = {}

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
        step = self._scheduler.plan()
        if not step:
            return
        readings = self._runner.run(list(step.values()))
        now = self._clock.now()
        for (sequence, chunk), read in zip(step.items(), readings, strict=True):
            call = self._calls[sequence]
            try:
                if not call.absorb(sequence, chunk, read, now):
                    continue
            except Exception as error:  # From `on_progress`, or a constraint: the other calls go on.
                self._withdraw(call)
                fail(call, error)
                continue
            self._scheduler.remove(sequence)
            del self._calls[sequence]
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
            self._scheduler.remove(sequence)
            del self._calls[sequence]
        return bool(live)


def fail(call: Call[Any], error: BaseException) -> None:
    if call.future.set_running_or_notify_cancel():
        call.future.set_exception(error)
