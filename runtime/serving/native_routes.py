"""The routes in SGLang's own shape, and those that tell of the server."""

import asyncio
from concurrent.futures import Future
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from sglang_repro.protocol import (
    EXTRA_SAMPLING,
    ORIGIN_TERMS,
    Generation,
    ScoreRequest,
    Scores,
    refuse_extras,
)
from sglang_repro.runtime.core.output_stream import collect
from sglang_repro.runtime.requests.arguments import GenerateArguments, parse_arguments
from sglang_repro.runtime.serving.bodies import (
    CloseSessionBody,
    EndProgramBody,
    GenerateBody,
    OpenSessionBody,
    ScoreBody,
)
from sglang_repro.runtime.serving.encoding import array, encode, event, event_stream, json_response
from sglang_repro.runtime.serving.service import Job, Service, require_logprobs


def native_routes(service: Service) -> APIRouter:
    router = APIRouter()
    engine = service.engine

    @router.post("/generate")
    async def generate(http: Request) -> Response:
        body, job = await service.admit(http, GenerateBody)
        arguments = await job.run(partial(_arguments, body, job))
        if body.hint:
            if not isinstance(body.text, str):
                raise ValueError("a hint takes one text")
            refuse_extras(hint := arguments.requests[0], "a hint", honours=(*EXTRA_SAMPLING, *ORIGIN_TERMS))
            await job.call(
                partial(engine.submit_hint, body.text, hint.visuals, hint.origin, body.add_special_tokens)
            )
            return JSONResponse({})

        def written(index: int, generation: Generation) -> bytes:
            if body.stream:
                return event(arguments.update(index, generation))
            return encode(arguments.result(index, generation))

        async def write(index: int, generation: Generation) -> bytes:
            tokens = len(generation.prompt_logprobs) + len(generation.output_logprobs)
            return await service.build(
                tokens * (1 + body.top_logprobs_num), partial(written, index, generation)
            )

        updates = await job.generate(arguments.requests, stream=body.stream)
        if body.stream:
            return event_stream(await write(*update) async for update in updates)
        parts = [await write(*update) for update in enumerate(await collect(updates))]
        return json_response(array(parts) if arguments.is_batch else parts[0])

    @router.post("/score")
    async def score(http: Request) -> Response:
        body, job = await service.admit(http, ScoreBody)

        def submit() -> Future[Scores]:
            require_logprobs(map(job.count_tokens, body.choices))
            visuals = job.reader.read(body.image_data, body.video_data)
            origin = body.origin.plain(**body.model_dump(include=set(ORIGIN_TERMS)))
            choices, rest = job.watched(body.choices), body.from_program()
            return engine.submit_score(
                ScoreRequest(body.text, choices, visuals=visuals, origin=origin, **rest)
            )

        scores = await job.call(submit)
        service.metrics.record(scores)

        def written() -> bytes:
            return array(encode([token.triple() for token in option.logprobs]) for option in scores.options)

        options = await service.build(sum(len(option.logprobs) for option in scores.options), written)
        usage = {"prompt_tokens": scores.usage.prompt_tokens, "cached_tokens": scores.usage.cached_tokens}
        return json_response(options, usage, "input_token_logprobs")

    @router.post("/open_session")
    async def open_session(http: Request) -> Response:
        body, job = await service.admit(http, OpenSessionBody)
        return json_response(encode(await job.run(partial(engine.open_session, session_id=body.session_id))))

    @router.post("/close_session")
    async def close_session(http: Request) -> Response:
        body, job = await service.admit(http, CloseSessionBody)
        await job.run(partial(engine.close_session, body.session_id, body.cache_salt))
        return JSONResponse({})

    @router.post("/end_program")
    async def end_program(http: Request) -> Response:
        body, job = await service.admit(http, EndProgramBody)
        await job.run(partial(engine.end_program, body.program))
        return JSONResponse({})

    def about() -> dict[str, Any]:
        info = engine.info()
        return {
            "model_path": info.model["path"],
            "tokenizer_path": info.model["path"],
            "is_generation": True,
            "system": asdict(info),
            "reasoning_parser": engine.reasoning_parser,
        }

    @router.get("/get_model_info")
    async def model_info() -> Response:
        return JSONResponse(about() | {"chat_template": asdict(engine.chat_template)})

    @router.get("/get_server_info")
    @router.get("/server_info")
    async def server_info() -> Response:
        stats = await asyncio.to_thread(engine.stats)
        return JSONResponse(
            about()
            | {
                "version": engine.info().version,
                "served_model_name": service.served_model,
                "context_length": service.context_length,
                "max_total_num_tokens": stats["kv_tokens"],
                "lora_paths": engine.lora_names,
                "stats": stats,
            }
        )

    @router.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        await asyncio.to_thread(engine.flush_cache)
        return JSONResponse({"status": "ok"})

    @router.get("/health")
    async def health() -> Response:
        service.require_health()
        return JSONResponse({"status": "ok"})

    @router.get("/metrics")
    async def metrics() -> Response:
        stats = await asyncio.to_thread(engine.stats)
        return Response(service.metrics.render(stats), media_type=CONTENT_TYPE_LATEST)

    return router


def _arguments(body: GenerateBody, job: Job) -> GenerateArguments:
    own = ("text", "return_text_in_logprobs", "stream", "hint", "origin", "splices", "add_special_tokens")
    options = {name: value for name, value in body if name not in own}
    arguments = parse_arguments(body.text, reader=job.reader, origin=body.origin.plain(), **options)
    if body.splices and arguments.is_batch:
        raise ValueError("splices take one prompt and one sample")
    fields = body.from_program()
    return replace(arguments, requests=[replace(request, **fields) for request in arguments.requests])
