"""Time and waiting, which a back end supplies so that it can order or simulate them."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any


class Clock:
    """Time, and who runs when. This one is the wall clock, under which all threads run freely.

    Programs and the engine wait only through it, so another clock can make them take turns or run on
    virtual time.
    """

    def now(self) -> float:
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def start(self, workers: Sequence[Callable[[], None]]) -> None:
        """Run each worker on a program thread of its own."""
        for worker in workers:
            threading.Thread(target=worker, name="program", daemon=True).start()

    def wait(self, future: Future[Any]) -> None:
        """Block until the future is finished or cancelled."""
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        done.wait()

    def engine_turn(self) -> AbstractContextManager[None]:
        """Held by an engine for the length of one step."""
        return nullcontext()


def finished(result: Any = None) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def resolve(future: Future[Any], outcome: Any) -> None:
    """With a result or an exception."""
    with suppress(InvalidStateError):  # It was cancelled, or another failure came first.
        (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)
