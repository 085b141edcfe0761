"""What the remote back ends share: one thread, on which any number of calls wait."""

import asyncio
import selectors
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from sglang_repro.lang.backends.http import Http, require_url
from sglang_repro.protocol import System

T = TypeVar("T")

FETCH_TIMEOUT_S = 5
SHUT_DOWN = "the back end has been shut down"


class _TimedSelector(selectors.DefaultSelector):
    """Adds up the time in which its loop had work, whether or not it had a core to do it on."""

    busy_s = 0.0
    _awake_since: float | None = None

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        asleep_at = time.perf_counter()
        self.busy_s += asleep_at - (self._awake_since or asleep_at)
        ready = super().select(timeout)
        self._awake_since = asleep_at if timeout == 0 else time.perf_counter()
        return ready


class RemoteBackend(System):
    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        self._selector = _TimedSelector()
        self._loop = asyncio.SelectorEventLoop(self._selector)
        self._stopping = asyncio.Event()
        self._lock = threading.RLock()
        arguments = (self._loop, self._stopping, close)
        self._thread = threading.Thread(target=_run, args=arguments, name="backend", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._stopping.set)

    def _submit(self, call: Coroutine[Any, Any, T]) -> Future[T]:
        """Cancelling the future closes the call's connection, which tells the server to stop."""
        with self._lock:
            if not self._stop.alive:
                call.close()
                raise RuntimeError(SHUT_DOWN)
            return asyncio.run_coroutine_threadsafe(_unless_stopped(call, self._stopping), self._loop)

    def timings(self) -> dict[str, float]:
        """`client` is how long its thread was busy. While it is, calls and tokens wait for it."""
        return {"client": self._selector.busy_s}

    def shutdown(self) -> None:
        """Fail the unfinished calls, and close the connections. The server goes on."""
        with self._lock:
            self._stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class HttpBackend(RemoteBackend):
    def __init__(self, http: Http) -> None:
        self._http = http
        super().__init__(http.close)

    def stats(self) -> dict[str, int]:
        return {"retried_calls": self._http.retries}

    def count_retries(self) -> int:
        return self._http.retries

    def timings(self) -> dict[str, float]:
        return super().timings() | {"retries": self._http.retries_s}

    def fetch(self, url: str) -> str:
        """A page, such as the server's metrics. Only the server itself is sent the key."""
        require_url("metrics_url", url)
        return self._submit(self._http.once("GET", url, FETCH_TIMEOUT_S)).result()


async def _unless_stopped(call: Awaitable[T], stopping: asyncio.Event) -> T:
    try:
        return await call
    except asyncio.CancelledError:
        if stopping.is_set():
            raise RuntimeError(SHUT_DOWN) from None
        raise


def _run(
    loop: asyncio.AbstractEventLoop, stopping: asyncio.Event, close: Callable[[], Awaitable[None]]
) -> None:
    async def until_stopped() -> None:
        await stopping.wait()
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        await close()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(until_stopped())
