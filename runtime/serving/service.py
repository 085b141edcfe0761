"""What the routes share: admission to the engine, and sending what it gives back."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from sglang_repro.inputs.images import read_visuals
from sglang_repro.protocol import GenerateRequest, Generation, Visual
from sglang_repro.runtime.core.output_stream import Update
from sglang_repro.runtime.engine import Engine
from sglang_repro.runtime.serving.errors import describe
from sglang_repro.runtime.serving.metrics import Metrics

T = TypeVar("T")


class Service:
    """Lives on the event loop's thread. Tokenising goes to other threads, so no request holds up the rest."""

    def __init__(self, engine: Engine, served_model: str, max_queue: int) -> None:
        self.engine = engine
        self.served_model = served_model
        self.metrics = Metrics()
        self._max_queue = max_queue
        self._queued = 0

    def require_size(self, prompts: int) -> None:
        if prompts > self._max_queue:
            raise HTTPException(413, f"the request has {prompts} prompts, and max_queue is {self._max_queue}")

    async def read_visuals(self, images: list[Any], videos: list[Any]) -> tuple[Visual, ...]:
        """No client may name a path."""
        return (
            await asyncio.to_thread(read_visuals, images, videos, allow_paths=False)
            if images or videos
            else ()
        )

    async def generate(
        self, http: Request, requests: Sequence[GenerateRequest], *, stream: bool
    ) -> AsyncIterator[Update]:
        """Bad input raises here, before any of a response is sent."""
        self._admit(http, len(requests))
        outputs = await asyncio.to_thread(self.engine.prepare, requests, stream=stream)
        http.state.cleanup.callback(outputs.cancel)
        await outputs.async_check()

        async def counted() -> AsyncIterator[Update]:
            async for index, generation in outputs:
                if generation.finish_reason:
                    self.metrics.record(generation.usage)
                yield index, generation

        return counted()

    async def call(self, http: Request, prompts: int, submit: Callable[[], Future[T]]) -> T:
        self._admit(http, prompts)
        gone: Future[None] = Future()
        http.state.cleanup.callback(gone.cancel)

        def start() -> Future[T]:  # The client may hang up while this is still tokenising.
            future = submit()
            gone.add_done_callback(lambda _: future.cancel())
            return future

        return await asyncio.wrap_future(await asyncio.to_thread(start))

    def _admit(self, http: Request, prompts: int) -> None:
        self.require_size(prompts)
        if self._queued + prompts > self._max_queue:
            raise HTTPException(429, f"the queue is full (max_queue={self._max_queue})", {"Retry-After": "1"})
        self._queued += prompts
        http.state.cleanup.callback(self._leave, prompts)

    def _leave(self, prompts: int) -> None:
        self._queued -= prompts


async def collect(updates: AsyncIterator[Update]) -> list[Generation]:
    latest = {index: generation async for index, generation in updates}
    return [latest[index] for index in range(len(latest))]


def event_stream(events: AsyncIterator[dict[str, Any]]) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except Exception as error:  # The status has gone out already.
            yield f"data: {json.dumps(describe(error)[1])}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")
