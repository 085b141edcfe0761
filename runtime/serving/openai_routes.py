"""The routes in OpenAI's shape."""

import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from sglang_repro.protocol import GenerateRequest, Generation, Origin
from sglang_repro.runtime.core.output_stream import Update, collect
from sglang_repro.runtime.requests.arguments import samples
from sglang_repro.runtime.serving.bodies import CompletionBody, OpenAIBody, is_batch
from sglang_repro.runtime.serving.chat import chat_requests
from sglang_repro.runtime.serving.chat_body import ChatBody
from sglang_repro.runtime.serving.encoding import (
    EVENT_STREAM,
    array,
    encode,
    event,
    event_stream,
    json_response,
)
from sglang_repro.runtime.serving.errors import ModelNotFound
from sglang_repro.runtime.serving.message_reader import MessageReader
from sglang_repro.runtime.serving.openai_choices import ChatChoice, Choice, CompletionChoice
from sglang_repro.runtime.serving.responses_body import ResponsesBody
from sglang_repro.runtime.serving.responses_output import ResponseOutput
from sglang_repro.runtime.serving.service import Service

DEFAULT_COMPLETION_TOKENS = 16


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    engine = service.engine
    card = {"id": service.served_model, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "sglang-repro", "max_model_len": service.context_length}
    adapters = {name: card | {"id": name, "parent": service.served_model} for name in engine.lora_names}
    cards = {service.served_model: card} | adapters

    @router.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(cards.values())})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in cards:
            raise ModelNotFound(name, cards)
        return JSONResponse(cards[name])

    @router.post("/completions")
    async def completions(http: Request) -> Response:
        body, job = await service.admit(http, CompletionBody)
        requests = await job.run(partial(_completion_requests, body, service.origin(body)))
        updates = await job.generate(requests, stream=body.stream)
        prompts = [request.prompt for request in requests[:: body.n]]

        def spell() -> list[str]:
            return [p if isinstance(p, str) else engine.tokenizer.decode(p, specials=True) for p in prompts]

        texts = await job.run(spell) if body.echo or body.logprobs is not None else [""] * len(prompts)
        choices = [CompletionChoice(i, r, texts[i // body.n], body.echo) for i, r in enumerate(requests)]
        head = _head(service, body, "cmpl", "text_completion")
        return await _respond(service, head, body, choices, updates)

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        body, job = await service.admit(http, ChatBody)
        requests, form = await job.run(partial(chat_requests, service, job, body))
        spelling = await job.run(engine.inputs.token_bytes) if body.logprobs else ()
        updates = await job.generate(requests, stream=body.stream)
        choices = [
            ChatChoice(i, r, MessageReader(form), body.stream, spelling) for i, r in enumerate(requests)
        ]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return await _respond(service, _head(service, body, "chatcmpl", kind), body, choices, updates)

    @router.post("/responses")
    async def responses(http: Request) -> Response:
        body, job = await service.admit(http, ResponsesBody)
        requests, form = await job.run(partial(chat_requests, service, job, body))
        await job.run(partial(encode, echoed := body.echoed()))  # A NaN in a tool is the client's.
        updates = await job.generate(requests, stream=body.stream)
        head = _head(service, body, "resp", "response")
        head["created_at"] = head.pop("created")
        output = ResponseOutput(head | echoed, MessageReader(form), engine.tokenizer.encode_piece)

        async def events() -> AsyncIterator[bytes]:
            yield output.begin()
            async for _, generation in updates:
                yield await service.build(0, partial(output.add, generation))
            yield await job.run(partial(output.end, generation))

        chunks = events()
        if body.stream:
            http.state.error_events = output.fail
            return StreamingResponse(chunks, media_type=EVENT_STREAM)
        async for _ in chunks:
            pass
        return json_response(encode(output.response))

    return router


def _completion_requests(body: CompletionBody, origin: Origin) -> list[GenerateRequest]:
    batch = body.prompt if is_batch(body.prompt) else [body.prompt]
    if not all(isinstance(one, str | list) for one in batch):
        raise ValueError("prompt must be a text, a list of token ids, or a list of either")
    prompts = [one if isinstance(one, str) else tuple(one) for one in batch]
    sampling = body.sampling(DEFAULT_COMPLETION_TOKENS if body.limit is None else body.limit)
    logprobs = body.logprobs is not None
    start = 0 if logprobs and body.echo else None
    blank = GenerateRequest(
        "",
        sampling,
        logprobs,
        start,
        body.logprobs or 0,
        origin=origin,
        add_special_tokens=body.add_special_tokens,
    )
    return [request for prompt in prompts for request in samples(replace(blank, prompt=prompt), body.n)]


def _head(service: Service, body: OpenAIBody, prefix: str, kind: str) -> dict[str, Any]:
    name, model = f"{prefix}-{uuid.uuid4().hex}", service.adapter(body) or service.served_model
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


async def _respond(
    service: Service,
    head: dict[str, Any],
    body: OpenAIBody,
    choices: Sequence[Choice],
    updates: AsyncIterator[Update],
) -> Response:
    def written(choice: Choice, generation: Generation) -> bytes:
        part = choice.next_part(generation)
        if not body.stream:
            return encode(part)
        usage: dict[str, Any] = {"usage": None} if body.stream_options.include_usage else {}
        if body.stream_options.continuous_usage_stats:
            usage = {"usage": _usage({0: generation}, 1)}
        return event(head | {"choices": [part]} | usage) if part else b""

    async def write(index: int, generation: Generation) -> bytes:
        choice = choices[index]
        return await service.build(choice.new_logprobs(generation), partial(written, choice, generation))

    if not body.stream:
        generations = dict(enumerate(await collect(updates)))
        parts = array([await write(*update) for update in generations.items()])
        return json_response(parts, head | {"usage": _usage(generations, body.n)}, "choices")

    async def events() -> AsyncIterator[bytes]:
        latest = {}
        async for index, generation in updates:
            latest[index] = generation
            if chunk := await write(index, generation):
                yield chunk
        if body.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": _usage(latest, body.n)})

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
