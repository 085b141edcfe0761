"""Time and waiting, which a back end supplies so that it can order or simulate them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any

_PATIENCE_S = 0.005
_engine_thread = threading.local()


class Clock:
    """Time, and who runs when. This one is the wall clock, under which all threads run freely.

    Programs and the engine wait only through it, so another clock can make them take turns or run on
    virtual time.
    """

    def now(self) -> float:
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def after(self, seconds: float) -> Future[None]:
        """Finishes that much later, on a program thread, unless it is cancelled."""
        over: Future[None] = Future()
        timer = threading.Timer(seconds, resolve, [over, None])
        timer.name, timer.daemon = "program", True
        over.add_done_callback(lambda _: timer.cancel())
        timer.start()
        return over

    def start(self, workers: Sequence[Callable[[], None]]) -> None:
        """Run each worker on a program thread of its own."""
        for worker in workers:
            threading.Thread(target=worker, name="program", daemon=True).start()

    def wait(self, future: Future[Any]) -> None:
        """Block until the future is finished or cancelled."""
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        done.wait()

    @contextmanager
    def program_turn(self) -> Iterator[None]:
        """Held by a thread for as long as it is in a program's function."""
        yield

    def book_engine_turn(self) -> threading.Event | None:
        """Say at once that an engine has work, though its thread may be slow to come for its turn."""
        return None

    @contextmanager
    def engine_turn(self, booking: threading.Event | None = None) -> Iterator[None]:
        """Held by an engine for the length of one step."""
        _engine_thread.leaving = leaving = deque[Future[None]]()
        try:
            yield
        finally:
            del _engine_thread.leaving
            try:
                self._carry_on(leaving)
            except RuntimeError as error:  # No thread can be started. That fails programs, not the engine.
                self._finish(leaving, error)

    def _carry_on(self, leaving: deque[Future[None]]) -> None:
        """The engine waits while they make headway, so that the calls that they make join its next step.
        One that takes long keeps its thread, and the rest get another.
        """
        while leaving:
            thread = threading.Thread(target=self._finish, args=[leaving], name="program", daemon=True)
            thread.start()
            left = -1
            while thread.is_alive() and left != (left := len(leaving)):
                thread.join(_PATIENCE_S)

    def _finish(self, leaving: deque[Future[None]], error: BaseException | None = None) -> None:
        with suppress(IndexError):  # Several threads may share them.
            while True:
                resolve(leaving.popleft(), error)


def off_engine_thread() -> Future[None] | None:
    """On an engine's thread: a future that another thread finishes after this step. Elsewhere None."""
    if (leaving := getattr(_engine_thread, "leaving", None)) is None:
        return None
    leaving.append(future := Future[None]())
    return future


def finished(result: Any = None) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def resolve(future: Future[Any], outcome: Any) -> None:
    """Finishes the future with a result or an exception, unless it is finished already."""
    with suppress(InvalidStateError):  # It was cancelled, or another failure came first.
        (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)
