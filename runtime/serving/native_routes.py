"""The routes in SGLang's own shape, and those that tell of the server."""

import asyncio
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from sglang_repro.protocol import Generation, ScoreRequest, Scores
from sglang_repro.runtime.requests.arguments import parse_arguments
from sglang_repro.runtime.serving.bodies import GenerateBody, ScoreBody
from sglang_repro.runtime.serving.responses import array, collect, encode, event, event_stream, json_response
from sglang_repro.runtime.serving.service import Service, require_logprobs


def native_routes(service: Service) -> APIRouter:
    router = APIRouter()
    engine = service.engine

    @router.post("/generate")
    async def generate(http: Request) -> Response:
        body, job = await service.admit(http, GenerateBody)
        options = {
            name: value
            for name, value in body
            if name not in ("text", "return_text_in_logprobs", "stream", "hint")
        }
        arguments = await job.run(partial(parse_arguments, body.text, reader=job.reader, **options))
        if body.hint:
            if not isinstance(body.text, str):
                raise ValueError("a hint takes one text")
            await job.call(partial(engine.submit_hint, body.text, arguments.requests[0].visuals))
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
            return engine.submit_score(ScoreRequest(body.text, job.watched(body.choices), visuals=visuals))

        scores = await job.call(submit)
        service.metrics.record(scores.usage)

        def written() -> bytes:
            return array(encode([token.triple() for token in option.logprobs]) for option in scores.options)

        options = await service.build(sum(len(option.logprobs) for option in scores.options), written)
        usage = {"prompt_tokens": scores.usage.prompt_tokens, "cached_tokens": scores.usage.cached_tokens}
        return json_response(options, usage, "input_token_logprobs")

    @router.get("/get_model_info")
    async def model_info() -> Response:
        info = engine.info()
        return JSONResponse(
            {
                "model_path": info.model["path"],
                "tokenizer_path": info.model["path"],
                "is_generation": True,
                "system": asdict(info),
                "chat_template": asdict(engine.chat_template),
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
