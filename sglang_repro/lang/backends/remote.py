"""What the remote back ends share: one thread, on which any number of calls wait."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from sglang_repro.protocol import Backend

T = TypeVar("T")


class RemoteBackend(Backend):
    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        self._loop = asyncio.new_event_loop()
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
                raise RuntimeError("the back end has been shut down")
            return asyncio.run_coroutine_threadsafe(call, self._loop)

    def shutdown(self) -> None:
        """Cancel the unfinished calls, and close the connections. The server goes on."""
        with self._lock:
            self._stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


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
