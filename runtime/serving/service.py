"""What the routes share: places in the queue, and threads for whatever grows with a request."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from itertools import accumulate
from typing import Any, TypeVar

from fastapi import Request
from starlette.datastructures import State
from starlette.exceptions import HTTPException

from sglang_repro.inputs.images import VisualReader
from sglang_repro.protocol import (
    Busy,
    ContextLengthExceeded,
    GenerateRequest,
    Generation,
    Origin,
    SamplingParams,
    Unsupported,
)
from sglang_repro.runtime.core.output_stream import OutputStream, Update
from sglang_repro.runtime.engine import Engine
from sglang_repro.runtime.serving.bodies import OpenAIBody, WorkBody
from sglang_repro.runtime.serving.errors import ModelNotFound
from sglang_repro.runtime.serving.limits import LARGE_BYTES, MAX_LOGPROBS, MAX_PIXELS, SMALL_BYTES
from sglang_repro.runtime.serving.metrics import Metrics

T = TypeVar("T")
B = TypeVar("B", bound=WorkBody)

# A reply with no more log-probabilities than this is built on the event loop, in a few milliseconds.
FEW_LOGPROBS = 1024
TURN_S = 0.005
# Work waits only behind work of its own size.
LANES = {"small": 4, "medium": 2, "large": 1, "visual": 4, "reply": 1}
# What vLLM and SGLang both take from a model's generation_config.json.
MODELS_OWN = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Service:
    """Lives on the event loop's thread."""

    def __init__(self, engine: Engine, served_model: str, max_queue: int) -> None:
        self.engine = engine
        self.served_model = served_model
        self.context_length: int = engine.info().model["context_length"]
        self.max_characters = self.context_length * engine.tokenizer.longest_token
        """No longer text fits the context."""
        self.metrics = Metrics()
        self.queued = 0
        self._max_queue = max_queue
        self._defaults = _sampling_defaults(engine.generation_config)
        self._base_names = ("", served_model, engine.info().model["path"])
        self._turn_ends = 0.0
        self._lanes = {name: ThreadPoolExecutor(threads, name) for name, threads in LANES.items()}

    def origin(self, body: OpenAIBody) -> Origin:
        return body.origin.plain(
            priority=body.priority, lora_path=self.adapter(body), cache_salt=body.cache_salt
        )

    def adapter(self, body: OpenAIBody) -> str | None:
        """It is named as `lora_path`, or as the model: alone, or after the base's name and a colon."""
        names, model = self.engine.lora_names, body.model or ""
        if not names or model in self._base_names:
            return body.lora_path
        base, _, named = ("", "", model) if model in names else model.rpartition(":")
        if named not in names:
            if body.lora_path is None or base == self.served_model:  # The base must not answer in its place.
                raise ModelNotFound(model, (self.served_model, *names))
            return body.lora_path
        if body.lora_path not in (None, named):
            raise ValueError(f"model names the adapter {named!r}, and lora_path {body.lora_path!r}")
        return named

    def require_health(self) -> None:
        if failure := self.engine.failure():
            raise HTTPException(503, failure)

    async def admit(self, http: Request, kind: type[B]) -> tuple[B, "Job"]:
        """Parse the body, and take its places before any other work is done for it."""
        self.require_health()
        http.state.is_checking = True
        raw = await http.body() or b"{}"

        def parse() -> tuple[B, int, bool]:
            body = kind.parse(raw)
            if isinstance(body, OpenAIBody):
                for name in self._defaults.keys() - body.model_fields_set:
                    setattr(body, name, self._defaults[name])
            return body, body.places(), body.has_visuals()

        body, places, has_visuals = (
            parse() if len(raw) <= SMALL_BYTES else await self.run(_lane(len(raw)), parse)
        )
        if places > self._max_queue:
            raise HTTPException(413, f"the request has {places} prompts, and max_queue is {self._max_queue}")
        if has_visuals and not self.engine.chat_template.takes_parts:
            raise Unsupported("the model takes text only, not images or video")
        if self.queued + places > self._max_queue:
            raise Busy(f"the queue is full (max_queue={self._max_queue})")
        lane = "visual" if has_visuals else _lane(len(raw) * places * body.readings())
        return body, Job(self, http.state, places, lane)

    async def run(self, lane: str, work: Callable[[], T]) -> T:
        """If the client goes before the work has begun, it never begins."""
        return await asyncio.wrap_future(self._lanes[lane].submit(work))

    async def build(self, logprobs: int, work: Callable[[], T]) -> T:
        """Make a part of a reply, and now and then give the other requests a turn."""
        if logprobs > FEW_LOGPROBS:
            return await self.run("reply", work)
        if time.monotonic() > self._turn_ends:
            self._turn_ends = time.monotonic() + TURN_S
            await asyncio.sleep(0)
        return work()


def _sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The model's sampling defaults, without invalid ones, which would make every request a 400."""
    defaults = {}
    for name in MODELS_OWN:
        if config.get(name) is not None and (name, config[name]) != ("top_k", 0):
            try:
                SamplingParams.from_dict({name: config[name]})
                defaults[name] = config[name]
            except ValueError as error:
                logging.getLogger(__name__).warning(
                    "A default in generation_config.json is unused: %s", error
                )
    return defaults


def _lane(size: int) -> str:
    return "small" if size <= SMALL_BYTES else "medium" if size <= LARGE_BYTES else "large"


class Job:
    """An admitted request. Whatever it has started ends when its client goes."""

    def __init__(self, service: Service, state: State, places: int, lane: str) -> None:
        self._service, self._state, self._places, self._lane = service, state, places, lane
        self._gone: Future[None] = Future()
        self._pixels = 0
        self.reader = VisualReader(allow_paths=False, charge=self._charge)
        service.queued += places
        state.cleanup.callback(self._gone.cancel)
        state.cleanup.callback(lambda: self._leave(self._places))

    async def run(self, work: Callable[[], T]) -> T:
        return await self._service.run(self._lane, work)

    async def call(self, submit: Callable[[], Future[T]]) -> T:
        def start() -> Future[T]:
            future = submit()
            self._gone.add_done_callback(lambda _: future.cancel())
            return future

        future = await self.run(start)
        self._state.is_checking = False
        return await asyncio.wrap_future(future)

    async def generate(self, requests: Sequence[GenerateRequest], *, stream: bool) -> AsyncIterator[Update]:
        """Bad input raises here, before any of a response is sent."""
        outputs = await self.run(lambda: self._prepare(requests, stream))
        await outputs.async_check()
        self._state.is_checking = False
        unread: dict[int, Generation] = {}
        news = asyncio.Event()

        async def follow() -> None:  # At the engine's pace, so that a slow reader holds no places.
            try:
                async for index, generation in outputs:
                    unread[index] = generation
                    news.set()
                    if generation.finish_reason:
                        self._service.metrics.record(generation)
                        self._leave(1)
            finally:
                self._leave(self._places)
                news.set()

        async def updates() -> AsyncIterator[Update]:
            while unread or not following.done():
                await news.wait()
                news.clear()
                while unread:
                    yield (index := next(iter(unread))), unread.pop(index)
            following.result()

        following = asyncio.ensure_future(follow())
        self._state.cleanup.callback(following.cancel)
        return updates()

    def _leave(self, places: int) -> None:
        places = min(places, self._places)
        self._places -= places
        self._service.queued -= places

    # The rest is for the lane's thread.

    def watched(self, batch: Iterable[T]) -> tuple[T, ...]:
        """Reading it raises once the client has gone, so that a long batch is given up half tokenised."""
        items = _Watched(batch)
        items.check = self._require_client
        return items

    def count_tokens(self, prompt: str | Sequence[int]) -> int:
        self._require_client()
        if not isinstance(prompt, str):
            return len(prompt)
        return len(self._service.engine.tokenizer.encode(prompt[: self._service.max_characters]))

    def _prepare(self, requests: Sequence[GenerateRequest], stream: bool) -> OutputStream:
        context = self._service.context_length
        for request in requests:  # Before the engine looks at each id.
            if not isinstance(request.prompt, str) and (tokens := len(request.prompt)) > context:
                raise ContextLengthExceeded(
                    f"the prompt has {tokens} tokens, too long for the model's context of {context}"
                )
        require_logprobs(self._most_logprobs(request) for request in requests if request.logprobs)
        outputs = self._service.engine.prepare(self.watched(requests), stream=stream)
        self._gone.add_done_callback(lambda _: outputs.cancel())
        return outputs

    def _most_logprobs(self, request: GenerateRequest) -> int:
        start = request.prompt_logprobs_from
        context, echoed = self._service.context_length, 0
        if start is not None:  # A session's earlier turns may fill the context.
            echoed = max((context if request.session else self.count_tokens(request.prompt)) - start, 0)
        tokens = min(echoed + request.sampling.max_new_tokens, context)
        return tokens * (1 + request.alternatives)

    def _charge(self, pixels: int) -> None:
        self._require_client()
        self._pixels += pixels
        if self._pixels > MAX_PIXELS:
            raise HTTPException(
                413, f"the images and videos have more than the limit of {MAX_PIXELS:,} pixels"
            )

    def _require_client(self) -> None:
        if self._gone.cancelled():
            raise CancelledError


class _Watched(tuple[T, ...]):
    check: Callable[[], None]

    def __iter__(self) -> Iterator[T]:
        for item in super().__iter__():
            self.check()
            yield item

    def __reduce__(self) -> tuple[type, tuple[list[T]]]:
        return tuple, (list(super().__iter__()),)  # For a replica.


def require_logprobs(counts: Iterable[int]) -> None:
    if any(total > MAX_LOGPROBS for total in accumulate(counts)):
        raise ValueError(
            f"the reply could list more than the limit of {MAX_LOGPROBS:,} log-probabilities, "
            "counting alternatives; ask for fewer samples, tokens or alternatives"
        )
