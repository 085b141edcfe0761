"""The routes in SGLang's own shape, and those that tell of the server."""

import asyncio
from dataclasses import asdict
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from sglang_repro.protocol import ScoreRequest
from sglang_repro.runtime.requests.arguments import parse_arguments
from sglang_repro.runtime.serving.bodies import GenerateBody, ScoreBody
from sglang_repro.runtime.serving.service import Service, collect, event_stream


def native_routes(service: Service) -> APIRouter:
    router = APIRouter()
    engine = service.engine

    @router.post("/generate")
    async def generate(http: Request) -> Response:
        body = GenerateBody.parse(await http.body())
        for batch in (body.text, body.input_ids):
            if isinstance(batch, list) and batch and not isinstance(batch[0], int):
                service.require_size(len(batch))
        options = {
            name: value
            for name, value in body
            if name not in ("text", "return_text_in_logprobs", "stream", "hint")
        }
        arguments = await asyncio.to_thread(parse_arguments, body.text, allow_paths=False, **options)
        if body.hint:
            if not isinstance(body.text, str):
                raise ValueError("a hint takes one text")
            await service.call(http, 1, partial(engine.submit_hint, body.text, arguments.requests[0].visuals))
            return JSONResponse({})
        updates = await service.generate(http, arguments.requests, stream=body.stream)
        if body.stream:
            return event_stream(arguments.update(*update) async for update in updates)
        return JSONResponse(arguments.results(await collect(updates)))

    @router.post("/score")
    async def score(http: Request) -> Response:
        body = ScoreBody.parse(await http.body())
        visuals = await service.read_visuals(body.image_data, body.video_data)
        request = ScoreRequest(body.text, tuple(body.choices), visuals=visuals)
        scores = await service.call(http, len(body.choices), partial(engine.submit_score, request))
        service.metrics.record(scores.usage)
        return JSONResponse(
            {
                "input_token_logprobs": [[t.triple() for t in option.logprobs] for option in scores.options],
                "prompt_tokens": scores.usage.prompt_tokens,
                "cached_tokens": scores.usage.cached_tokens,
            }
        )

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
        return JSONResponse({"status": "ok"})

    @router.get("/metrics")
    async def metrics() -> Response:
        stats = await asyncio.to_thread(engine.stats)
        return Response(service.metrics.render(stats), media_type=CONTENT_TYPE_LATEST)

    return router
