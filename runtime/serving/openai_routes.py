"""The routes in OpenAI's shape."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from sglang_repro.protocol import IMAGE_MARK, VIDEO_MARK, GenerateRequest, Generation
from sglang_repro.runtime.core.output_stream import Update
from sglang_repro.runtime.requests.arguments import samples
from sglang_repro.runtime.serving.bodies import ChatBody, CompletionBody, OpenAIBody
from sglang_repro.runtime.serving.openai_choices import ChatChoice, Choice, CompletionChoice
from sglang_repro.runtime.serving.service import Service, collect, event_stream

DEFAULT_COMPLETION_TOKENS = 16


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    engine = service.engine
    context_length = engine.info().model["context_length"]
    started = int(time.time())

    @router.get("/models")
    async def models() -> Response:
        card = {"id": service.served_model, "object": "model", "created": started, "owned_by": "sglang-repro"}
        return JSONResponse({"object": "list", "data": [card | {"max_model_len": context_length}]})

    @router.post("/completions")
    async def completions(http: Request) -> Response:
        body = CompletionBody.parse(await http.body())
        prompts = _prompts(body.prompt)
        service.require_size(len(prompts) * body.n)
        sampling = body.sampling(DEFAULT_COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens)
        logprobs = body.logprobs is not None
        start = 0 if logprobs and body.echo else None
        firsts = [
            GenerateRequest(p, sampling, logprobs, start, body.logprobs or 0, body.priority) for p in prompts
        ]
        requests = [request for first in firsts for request in samples(first, body.n)]
        updates = await service.generate(http, requests, stream=body.stream)
        texts = [p if isinstance(p, str) else engine.tokenizer.decode(p, specials=True) for p in prompts]
        choices = [CompletionChoice(i, r, texts[i // body.n], body.echo) for i, r in enumerate(requests)]
        return await _respond(_head(service, "cmpl", "text_completion"), body, choices, updates)

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        body = ChatBody.parse(await http.body())
        sources: dict[str, list[str]] = {IMAGE_MARK: [], VIDEO_MARK: []}
        messages = [message.plain(sources) for message in body.messages]
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        request = GenerateRequest(
            await asyncio.to_thread(engine.chat_template.render, messages, True, body.chat_template_kwargs),
            body.sampling(context_length if limit is None else limit),
            logprobs=body.logprobs,
            alternatives=body.top_logprobs,
            priority=body.priority,
            as_much_as_fits=limit is None,
            visuals=await service.read_visuals(sources[IMAGE_MARK], sources[VIDEO_MARK]),
        )
        requests = samples(request, body.n)
        updates = await service.generate(http, requests, stream=body.stream)
        choices = [ChatChoice(index, request, body.stream) for index, request in enumerate(requests)]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return await _respond(_head(service, "chatcmpl", kind), body, choices, updates)

    return router


def _prompts(prompt: Any) -> list[str | tuple[int, ...]]:
    batch = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
    if not all(isinstance(one, str | list) for one in batch):
        raise ValueError("prompt must be a text, a list of token ids, or a list of either")
    return [one if isinstance(one, str) else tuple(one) for one in batch]


def _head(service: Service, prefix: str, kind: str) -> dict[str, Any]:
    name = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": service.served_model}


async def _respond(
    head: dict[str, Any], body: OpenAIBody, choices: Sequence[Choice], updates: AsyncIterator[Update]
) -> Response:
    if not body.stream:
        generations = dict(enumerate(await collect(updates)))
        parts = [choices[index].next_part(generation) for index, generation in generations.items()]
        return JSONResponse(head | {"choices": parts, "usage": _usage(generations, body.n)})

    async def events() -> AsyncIterator[dict[str, Any]]:
        latest = {}
        async for index, generation in updates:
            latest[index] = generation
            if part := choices[index].next_part(generation):
                yield head | {"choices": [part]}
        if body.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(latest, body.n)}

    return event_stream(events())


def _usage(generations: Mapping[int, Generation], n: int) -> dict[str, Any]:
    """A prompt counts once, however many samples it has."""
    firsts = [generation.usage for index, generation in generations.items() if index % n == 0]
    prompt = sum(usage.prompt_tokens or 0 for usage in firsts)
    output = sum(generation.usage.output_tokens or 0 for generation in generations.values())
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens or 0 for usage in firsts)},
    }
