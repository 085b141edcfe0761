"""SGLang's offline engine. Each call is a task on its event loop, as on its server."""

import asyncio
import re
import time
from collections.abc import Callable
from typing import Any

import sglang

from sglang_repro.baselines.workers.link import (
    FLUSH,
    Link,
    as_images,
    load_tokenizer,
    option_tokens,
    prompt_reading,
    reads_prompt,
    scores_of,
)
from sglang_repro.protocol import GenerateRequest, Generation, ScoreRequest, Scores, Usage

NO_OUTPUT = {"max_new_tokens": 0}
FLUSH_WAIT_S = 60


def serve(link: Link, **engine_arguments: Any) -> None:
    engine = sglang.Engine(**engine_arguments)
    link.ready(sglang.__version__, engine_arguments["dtype"])
    worker = Worker(engine, load_tokenizer(engine_arguments["model_path"]).encode)
    engine.loop.run_until_complete(link.answer_concurrently(worker.answer))


class Worker:
    def __init__(self, engine: Any, encode: Callable[..., list[int]]) -> None:
        self._engine, self._encode = engine, encode

    async def answer(self, content: Any) -> Any:
        if content == FLUSH:  # `Engine.flush_cache` would run the loop, which is running.
            if not (await self._engine.tokenizer_manager.flush_cache(timeout_s=FLUSH_WAIT_S)).success:
                raise RuntimeError("SGLang did not flush its cache")
        elif isinstance(content, tuple):
            await self._compute(content[1])
        elif isinstance(content, ScoreRequest):
            return await self._score(content)
        else:
            return await (self._read if reads_prompt(content) else self._generate)(content)
        return None

    async def _compute(self, tokens: list[int], **options: Any) -> Any:
        output = await self._engine.async_generate(
            input_ids=tokens, sampling_params=dict(NO_OUTPUT), **options
        )
        return output["meta_info"]

    async def _read(self, request: GenerateRequest) -> Generation:
        tokens, count = list(map(int, request.prompt)), request.alternatives
        meta = await self._compute(tokens, return_logprob=True, logprob_start_len=0, top_logprobs_num=count)
        tops = ([(token, logprob) for logprob, token, _ in top] for top in meta["input_top_logprobs"][1:])
        return prompt_reading(request, tops)

    async def _generate(self, request: GenerateRequest) -> Generation:
        text, images = as_images(request)
        outputs = await self._engine.async_generate(
            input_ids=self._encode(text, add_special_tokens=request.add_special_tokens),
            image_data=images or None,
            sampling_params=sampling_params(request),
            cache_salt=request.origin.cache_salt,
            stream=True,
        )
        arrivals = [(time.perf_counter(), output) async for output in outputs]
        times, (_, output) = [at for at, _ in arrivals], arrivals[-1]
        meta = output["meta_info"]
        if (reason := meta["finish_reason"])["type"] == "abort":  # A stream does not raise it.
            raise ValueError(reason["message"])
        usage = Usage(meta["prompt_tokens"], meta["cached_tokens"], meta["completion_tokens"])
        # It stops at a `stop_regex`, but leaves the match in the text.
        matches = (re.search(stop, output["text"]) for stop in request.sampling.stop_regex)
        end = min((match.start() for match in matches if match), default=None)
        text = output["text"][:end]
        return Generation(text, reason["type"], usage, first_token_at=times[0], token_times=times)

    async def _score(self, request: ScoreRequest) -> Scores:
        """It gives no log-probability at `logprob_start_len` itself, and reads the cache up to there."""
        options, salt = option_tokens(request, self._encode), request.origin.cache_salt
        tokens = self._encode(request.context, add_special_tokens=request.add_special_tokens)
        context = await self._compute(tokens, cache_salt=salt)
        metas = await asyncio.gather(
            *(
                self._compute(whole, return_logprob=True, logprob_start_len=start - 1, cache_salt=salt)
                for whole, start in options
            )
        )
        logprobs = ([logprob for logprob, *_ in meta["input_token_logprobs"][1:]] for meta in metas)
        # What the context had to compute is charged to the options, which then found it cached.
        cached = sum(meta["cached_tokens"] for meta in [context, *metas]) - context["prompt_tokens"]
        return scores_of(options, logprobs, max(cached, 0))


def sampling_params(request: GenerateRequest) -> dict[str, Any]:
    sampling = request.sampling
    alike = ("max_new_tokens", "temperature", "top_p", "top_k", "stop", "ignore_eos", "regex", "json_schema")
    settings = {name: getattr(sampling, name) for name in alike} | sampling.extras()
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}
    return settings | {
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias} or None,
        "sampling_seed": None if sampling.seed is None else sampling.seed % 2**63,
        "stream_interval": sampling.max_new_tokens + 1,  # It then sends the first token, and the end.
    }
