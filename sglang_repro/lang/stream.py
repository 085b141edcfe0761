"""Runs one state's statements in order, without a thread of its own.

A statement is a generator that yields the futures it waits for. Whichever thread finishes such a future
carries the stream on from there. An engine's thread stops short of a user's code: see `_leave_engine`.
"""

import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from sglang_repro.protocol import resolve

T = TypeVar("T")
Steps = Generator[Future[Any], Any, T]


class Stream:
    def __init__(self) -> None:
        self.error: BaseException | None = None
        """The first failure. Every later statement fails with it, without running."""
        self._lock = threading.Lock()
        self._queue: deque[tuple[Steps[Any], Future[Any]]] = deque()
        self._awaited: Future[Any] | None = None

    def push(self, steps: Steps[T]) -> Future[T]:
        """Run a statement after those before it. Returns as soon as the stream has to wait."""
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()  # So that nobody who waits for it can cancel it.
        with self._lock:
            self._queue.append((steps, done))
            was_idle = len(self._queue) == 1
        if was_idle:
            self._advance(None)
        return done

    def cancel(self, reason: BaseException | None = None) -> None:
        with self._lock:
            self.error = self.error or reason or CancelledError("the program was cancelled")
            awaited = self._awaited
        if awaited is not None:
            awaited.cancel()

    def _advance(self, finished: Future[Any] | None) -> None:
        while True:
            steps, done = self._queue[0]
            try:
                awaited = self._resume(steps, finished)
            except StopIteration as stop:
                done.set_result(stop.value)
            except BaseException as error:
                self.error = self.error or error
                done.set_exception(self.error)
            else:
                if awaited.done():  # Looping here, not in a callback, keeps the stack flat.
                    finished = awaited
                    continue
                self._wait_for(awaited)
                return
            finished = None
            with self._lock:
                self._queue.popleft()
                self._awaited = None
                if not self._queue:
                    return

    def _resume(self, steps: Steps[Any], finished: Future[Any] | None) -> Future[Any]:
        if self.error is not None:
            raise self.error
        return steps.send(None if finished is None else finished.result())

    def _wait_for(self, awaited: Future[Any]) -> None:
        with self._lock:
            self._awaited = awaited
            cancelled = self.error is not None
        awaited.add_done_callback(self._advance)
        if cancelled:
            awaited.cancel()


def settled(call: Future[Any]) -> Future[None]:
    """Finishes when the call does, however that went. Cancelling it cancels the call."""
    over: Future[None] = Future()
    over.add_done_callback(lambda _: call.cancel())
    call.add_done_callback(lambda _: resolve(over, None))
    return over


def all_or_first_failure(statements: Sequence[Future[Any]]) -> Future[None]:
    outcome: Future[None] = Future()
    countdown = reversed(range(len(statements)))

    def note(statement: Future[Any]) -> None:
        if (error := statement.exception()) is not None or next(countdown) == 0:
            resolve(outcome, error)

    for statement in statements:
        statement.add_done_callback(note)
    if not statements:
        outcome.set_result(None)
    return outcome
