"""The routes in OpenAI's shape."""

import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from sglang_repro.protocol import IMAGE_MARK, VIDEO_MARK, GenerateRequest, Generation
from sglang_repro.runtime.core.output_stream import Update
from sglang_repro.runtime.requests.arguments import samples
from sglang_repro.runtime.serving.bodies import ChatBody, CompletionBody, OpenAIBody, is_batch
from sglang_repro.runtime.serving.limits import MAX_LOGPROBS
from sglang_repro.runtime.serving.openai_choices import ChatChoice, Choice, CompletionChoice
from sglang_repro.runtime.serving.responses import array, collect, encode, event, event_stream, json_response
from sglang_repro.runtime.serving.service import Job, Service

DEFAULT_COMPLETION_TOKENS = 16


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    engine = service.engine
    started = int(time.time())

    @router.get("/models")
    async def models() -> Response:
        card = {"id": service.served_model, "object": "model", "created": started, "owned_by": "sglang-repro"}
        return JSONResponse({"object": "list", "data": [card | {"max_model_len": service.context_length}]})

    @router.post("/completions")
    async def completions(http: Request) -> Response:
        body, job = await service.admit(http, CompletionBody)
        requests = await job.run(partial(_completion_requests, body))
        updates = await job.generate(requests, stream=body.stream)
        prompts = [request.prompt for request in requests[:: body.n]]

        def spell() -> list[str]:
            return [p if isinstance(p, str) else engine.tokenizer.decode(p, specials=True) for p in prompts]

        texts = await job.run(spell) if body.echo or body.logprobs is not None else [""] * len(prompts)
        choices = [CompletionChoice(i, r, texts[i // body.n], body.echo) for i, r in enumerate(requests)]
        return await _respond(service, _head(service, "cmpl", "text_completion"), body, choices, updates)

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        body, job = await service.admit(http, ChatBody)
        requests = await job.run(partial(_chat_requests, service, job, body))
        spelling = await job.run(engine.token_bytes) if body.logprobs else ()
        updates = await job.generate(requests, stream=body.stream)
        choices = [ChatChoice(index, one, body.stream, spelling) for index, one in enumerate(requests)]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return await _respond(service, _head(service, "chatcmpl", kind), body, choices, updates)

    return router


def _completion_requests(body: CompletionBody) -> list[GenerateRequest]:
    batch = body.prompt if is_batch(body.prompt) else [body.prompt]
    if not all(isinstance(one, str | list) for one in batch):
        raise ValueError("prompt must be a text, a list of token ids, or a list of either")
    prompts = [one if isinstance(one, str) else tuple(one) for one in batch]
    sampling = body.sampling(DEFAULT_COMPLETION_TOKENS if body.limit is None else body.limit)
    logprobs = body.logprobs is not None
    start = 0 if logprobs and body.echo else None
    firsts = [
        GenerateRequest(p, sampling, logprobs, start, body.logprobs or 0, body.priority) for p in prompts
    ]
    return [request for first in firsts for request in samples(first, body.n)]


def _chat_requests(service: Service, job: Job, body: ChatBody) -> list[GenerateRequest]:
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true")
    sources: dict[str, list[str]] = {IMAGE_MARK: [], VIDEO_MARK: []}
    messages = [message.plain(sources) for message in body.messages]
    most = service.context_length
    if len(messages) > most or sum(len(one["content"]) for one in messages) > service.max_characters:
        raise ValueError(f"the messages are far too long for the model's context of {most} tokens")
    if body.logprobs:
        most = min(most, MAX_LOGPROBS // (body.places() * (1 + max(body.top_logprobs, 0))))
    continues = body.continue_final_message
    opens_turn = not continues if body.add_generation_prompt is None else body.add_generation_prompt
    request = GenerateRequest(
        service.engine.chat_template.render(messages, opens_turn, body.chat_template_kwargs, continues),
        body.sampling(most if body.limit is None else body.limit),
        logprobs=body.logprobs,
        alternatives=body.top_logprobs,
        priority=body.priority,
        as_much_as_fits=body.limit is None,
        visuals=job.reader.read(sources[IMAGE_MARK], sources[VIDEO_MARK]),
    )
    return samples(request, body.n)


def _head(service: Service, prefix: str, kind: str) -> dict[str, Any]:
    name = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": service.served_model}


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
        usage = {"usage": _usage({0: generation}, 1)} if body.stream_options.continuous_usage_stats else {}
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
