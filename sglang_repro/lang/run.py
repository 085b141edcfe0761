"""Runs programs: one on the calling thread, or many on a bounded number of threads."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from sglang_repro.lang.interpreter import Interpreter
from sglang_repro.lang.state import ProgramState
from sglang_repro.protocol import Backend, CallRecord, Clock


class ProgramRun:
    """One execution of a program, and what a measurement needs to know of it."""

    def __init__(
        self, body: Callable[[ProgramState], Any], backend: Backend, sampling: Mapping[str, Any]
    ) -> None:
        self._body = body
        self._clock = backend.clock
        self.calls: list[CallRecord] = []
        self.state = ProgramState(Interpreter(backend, sampling, self.calls))
        self.started_at = self.finished_at = 0.0
        self.error: BaseException | None = None

    def execute(self) -> None:
        """Returns once the last call has ended. An error is kept, not raised."""
        self.started_at = self._clock.now()
        try:
            self._body(self.state)
            self.state.sync()
        except BaseException as error:
            self.error = error
            self.cancel(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self.finished_at = self._clock.now()

    def cancel(self, reason: BaseException | None = None) -> None:
        self.state._stream.cancel(reason)

    def variables(self) -> dict[str, str]:
        """The results that were reached."""
        futures = self.state._variables.items()
        return {name: done.result().value for name, done in futures if done.done() and not done.exception()}


def run_all(
    runs: Sequence[ProgramRun], clock: Clock, concurrency: int, on_finish: Callable[[int], None]
) -> None:
    """Start the runs in order, `concurrency` at a time. `on_finish` gets each one's index, on its thread.

    If the wait is interrupted, the unfinished runs are cancelled and `on_finish` is not called again.
    """
    lock = threading.Lock()
    indexes = iter(range(len(runs)))
    unfinished = len(runs)
    ended: Future[None] = Future()

    def work() -> None:
        nonlocal unfinished
        try:
            while not ended.done() and (index := next(indexes, None)) is not None:
                runs[index].execute()
                with lock:
                    if ended.done():
                        return
                    on_finish(index)
                    unfinished -= 1
                    if not unfinished:
                        ended.set_result(None)
        except (
            BaseException
        ) as error:  # Such as SystemExit from a program, which would else end only this thread.
            with lock:
                if not ended.done():
                    ended.set_exception(error)

    if not runs:
        return
    try:
        clock.start([work] * min(concurrency, len(runs)))
        clock.wait(ended)
        ended.result()
    except BaseException:
        with lock:
            ended.cancel()
        for run in runs:
            run.cancel()
        raise
