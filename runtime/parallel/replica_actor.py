"""One replica: a whole engine in a Ray actor, which also tells the router what it has evicted."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from sglang_repro.protocol import GenerateRequest, Generation, ScoreRequest, Service, Span, SystemInfo
from sglang_repro.runtime.models.model import Model
from sglang_repro.runtime.models.registry import register_model
from sglang_repro.runtime.options import EngineOptions

WATCH_INTERVAL_S = 0.5


class Update(NamedTuple):
    reply: Any
    """Its times count from when this was sent, since machines share no clock."""
    evicted: list[list[int]]
    """The leaves evicted since the last update, each as its prefix up to the leaf's first key."""


class Replica:
    def start(
        self,
        make_engine: Callable[..., Any],
        model: tuple[str, str, type[Model]],
        options: EngineOptions,
        threads: int,
    ) -> SystemInfo:
        path, model_type, cls = model
        register_model(model_type, cls)  # This process has not run the user's.
        torch.set_num_threads(threads)
        self._evicted: deque[list[int]] = deque()
        self._engine = make_engine(path, **vars(replace(options, on_evict=self._evicted.append)))
        info: SystemInfo = self._engine.info()
        return info

    async def run(self, request: Any, streams: bool) -> AsyncIterator[Update]:
        if isinstance(request, GenerateRequest):
            outputs, is_first = self._engine.prepare([request], stream=True), True
            try:
                async for _, generation in outputs:
                    if streams or is_first or generation.finish_reason:  # The router hears of the first.
                        is_first = False
                        yield self._update(generation)
            finally:
                outputs.cancel()
        elif isinstance(request, ScoreRequest):
            yield self._update(await asyncio.wrap_future(self._engine.submit_score(request)))
        else:
            await asyncio.wrap_future(self._engine.submit_hint(*request))
            yield self._update(None)

    async def wait_for_failure(self) -> None:
        while not self._engine.failure():
            await asyncio.sleep(WATCH_INTERVAL_S)

    async def end_program(self, program: str) -> None:
        self._engine.end_program(program)

    async def stats(self) -> dict[str, int]:
        return dict(await asyncio.to_thread(self._engine.stats))

    async def start_timeline(self) -> float:
        """Returns the time on its own clock."""
        self._stop_timeline = await asyncio.to_thread(self._engine.record_timeline)
        return time.perf_counter()

    async def stop_timeline(self) -> list[Span]:
        return list(await asyncio.to_thread(self._stop_timeline))

    async def flush_cache(self) -> None:
        await asyncio.to_thread(self._engine.flush_cache)
        self._evicted.clear()

    def _update(self, reply: Any) -> Update:
        evicted = self._evicted
        return Update(shifted(reply, -time.perf_counter()), [evicted.popleft() for _ in range(len(evicted))])


def shifted(reply: Any, seconds: float) -> Any:
    if isinstance(reply, Generation) and reply.first_token_at is not None:
        reply = replace(reply, first_token_at=reply.first_token_at + seconds)
    if service := reply and reply.service:
        changes = tuple(at + seconds for at in service.changes)
        reply = replace(reply, service=Service(service.queued_at + seconds, changes))
    return reply
