"""Requests that arrive together, and the ways to wait for them: blocking or async, whole or streamed."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from sglang_repro.protocol import Clock, GenerateRequest, Generation, OnProgress
from sglang_repro.runtime.core.loop import Call, Executor

T = TypeVar("T")

Update = tuple[int, Generation]


async def collect(updates: AsyncIterable[Update]) -> list[Generation]:
    """Each request's last update, in the order of the requests."""
    latest = {index: generation async for index, generation in updates}
    return [latest[index] for index in range(len(latest))]


class OutputStream:
    """Checks its requests when it is made, starts them when it is first read, and cancels them when the
    reading stops. A slow reader gets each request's latest state, not a backlog.
    """

    def __init__(
        self,
        requests: Sequence[GenerateRequest],
        make_call: Callable[[GenerateRequest, OnProgress], Call],
        loop: Executor,
        clock: Clock,
        stream: bool,
    ) -> None:
        self._calls: list[Call] = []
        with self._cancelled_on_error():
            for index, request in enumerate(requests):
                self._calls.append(make_call(request, partial(self._post, index) if stream else None))
        self._loop, self._clock = loop, clock
        self._engine_alive: object = make_call  # A method of the engine, which must outlive the reading.
        self._lock = threading.RLock()
        self._unread: dict[int, Generation | Future[Generation]] = {}
        self._news: Future[None] = Future()
        self._unfinished = len(requests)

    def __iter__(self) -> Iterator[Update]:
        try:
            self._start()
            while self._unfinished:
                self._clock.wait(self._news)
                yield from self._take()
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncIterator[Update]:
        try:
            self._start()
            while self._unfinished:
                await asyncio.wrap_future(self._news)
                for update in self._take():
                    yield update
        finally:
            self.cancel()

    def check(self) -> None:
        """Wait for the constraints to be compiled, and raise if one is refused."""
        with self._cancelled_on_error():
            for compiling in self._compiling():
                compiling.result()

    async def async_check(self) -> None:
        with self._cancelled_on_error():
            for compiling in self._compiling():
                if not compiling.done():
                    await asyncio.wrap_future(compiling)
                compiling.result()

    def results(self) -> list[Generation]:
        return [generation for _, generation in sorted(dict(iter(self)).items())]

    def updates(self, convert: Callable[[int, Generation], T]) -> Iterator[T]:
        return self._ending_with(convert(*update) for update in self)

    def async_updates(self, convert: Callable[[int, Generation], T]) -> AsyncIterator[T]:
        async def read() -> AsyncIterator[T]:
            try:
                async for update in self:
                    yield convert(*update)
            finally:  # Closing this generator does not close the one that it reads.
                self.cancel()

        return self._ending_with(read())

    def cancel(self) -> None:
        for call in self._calls:
            call.future.cancel()
        for compiling in self._compiling():
            compiling.cancel()
        self._calls = []  # They refer back to this object, and should not wait for the cycle collector.
        self._engine_alive = None

    def _ending_with(self, reader: T) -> T:
        """A generator that is dropped before it has started runs no `finally`."""
        weakref.finalize(reader, self.cancel)
        return reader

    @contextmanager
    def _cancelled_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.cancel()
            raise

    def _compiling(self) -> list[Future[object]]:
        return [call.request.compiling for call in self._calls if call.request.compiling]

    def _start(self) -> None:
        for index, call in enumerate(self._calls):
            call.future.add_done_callback(partial(self._post, index))
        self._loop.submit(self._calls)

    def _post(self, index: int, update: Generation | Future[Generation]) -> None:
        with self._lock:
            self._unread[index] = update
            news = self._news
        with suppress(InvalidStateError):  # The reader has been told already, or has gone.
            news.set_result(None)

    def _take(self) -> Iterator[Update]:
        with self._lock:
            unread, self._unread, self._news = self._unread, {}, Future()
        for index, update in unread.items():
            if isinstance(update, Future):
                self._unfinished -= 1
                update = update.result()
            yield index, update
