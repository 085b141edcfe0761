"""LMQL's own queries, constraints and `score`, all at once on one local model."""

import asyncio
import multiprocessing.connection
import os
import sys
import threading
from functools import cache
from importlib.metadata import version
from typing import Any

import lmql

from sglang_repro.baselines.workers.link import FLUSH, Link, cut_at_stop
from sglang_repro.protocol import (
    GenerateRequest,
    Generation,
    OptionScore,
    ScoreRequest,
    Scores,
    TokenLogprob,
    Usage,
)


def serve(
    link: Link, model: str, device: str, dtype: str, eos_ids: list[int], adds_bos: bool, batch_size: int
) -> None:
    options: dict[str, Any] = {"cuda": device == "cuda", "dtype": dtype}
    local = lmql.model(f"local:{model}", batch_size=batch_size, **options)
    tokenizer = local.get_tokenizer()
    if not adds_bos:  # It would put one in front of every prompt, and so answer otherwise than the rest.
        type(tokenizer).bos_token_id = None
    other_ends = tuple(tokenizer.decode([end]) for end in eos_ids if end != tokenizer.eos_token_id)
    asyncio.run(_serve(link, local, dtype, other_ends))


async def _serve(link: Link, model: Any, dtype: str, other_ends: tuple[str, ...]) -> None:
    async def answer(content: Any) -> Any:
        if content == FLUSH:  # It keeps nothing between queries.
            return None
        if isinstance(content, ScoreRequest):
            return await _score(model, content)
        return await _generate(model, content, other_ends)

    await model.generate("One", max_tokens=1)  # The model loads with the first query.
    threading.Thread(target=_exit_with_the_model, daemon=True).start()
    link.ready(version("lmql"), dtype)
    await link.answer_concurrently(answer)


def _exit_with_the_model() -> None:
    """LMQL would spin for ever on the pipe to its model's process."""
    multiprocessing.connection.wait([child.sentinel for child in multiprocessing.active_children()])
    print(
        "error: LMQL's model process died; if memory ran out, lower system.batch_size",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)


async def _generate(model: Any, request: GenerateRequest, other_ends: tuple[str, ...]) -> Generation:
    """It calls Transformers, which takes what is not stated from the checkpoint, or else a `top_k` of 50."""
    sampling = request.sampling
    drawing: dict[str, Any] = {"repetition_penalty": float(sampling.repetition_penalty)}
    if sampling.temperature:
        drawing |= {"decoder": "sample", "temperature": sampling.temperature, "top_k": 0, "top_p": 1.0}
    stops = sampling.stop if sampling.is_constrained else sampling.stop + other_ends
    query = _query(sampling.max_new_tokens, sampling.regex, stops)
    # It sends a chunk's last token twice. So where chunks follow each other, its token cache must be off.
    steps = {"chunksize": 1, "cache": sampling.regex is None}
    text = await query(request.prompt, model=model, max_len=2**20, **steps, **drawing)
    return Generation(*cut_at_stop(text[0] if isinstance(text, list) else text, (), at_limit=False), Usage())


@cache
def _query(limit: int, regex: str | None, stops: tuple[str, ...]) -> Any:
    # A whole number here takes the place of the chunk size, which all queries share. That suits a free
    # output, since LMQL keeps no KV from one chunk to the next. Under a pattern the mask changes with each
    # token, and the rest of a chunk would be thrown away.
    bound = limit + (1 if regex is None else 0.5)
    conditions = [
        f"len(TOKENS(OUTPUT)) < {bound}",
        *(f"STOPS_BEFORE(OUTPUT, {stop!r})" for stop in stops),
    ]
    conditions += [] if regex is None else [f"REGEX(OUTPUT, {regex!r})"]
    source = f'"{{prompt}}[OUTPUT]" where {" and ".join(conditions)}\nreturn OUTPUT'
    return lmql.query(source, input_variables=["prompt"], is_async=True)


async def _score(model: Any, request: ScoreRequest) -> Scores:
    result = await model.score(request.context, list(request.options))
    options = (tuple(TokenLogprob(None, float(one)) for one in scores) for scores in result.token_scores)
    return Scores(tuple(OptionScore(None, logprobs) for logprobs in options), Usage())
