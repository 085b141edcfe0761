"""Guidance's own `gen` and `select`, a call at a time. It runs 0.3.1, and the paper's 0.1.8."""

from functools import partial
from os.path import commonprefix
from typing import Any

import guidance
import numpy as np
import torch

from sglang_repro.baselines.workers.link import Link, Request
from sglang_repro.protocol import Generation, ScoreRequest, Scores, Usage

IS_CURRENT = guidance.__version__ != "0.1.8"


def serve(link: Link, model: str, device: str, dtype: str, eos_ids: list[int]) -> None:
    options: dict[str, Any] = {"echo": False, "torch_dtype": getattr(torch, dtype)}
    options |= {"enable_monitoring": False} if IS_CURRENT else {"caching": False}
    if device == "cuda":
        options |= {"device_map" if IS_CURRENT else "device": device}
    start = guidance.models.Transformers(model, **options)
    engine = start._interpreter.engine if IS_CURRENT else start
    tokenizer, bos_name = (engine.tokenizer, "_bos_token_id") if IS_CURRENT else (start, "bos_token")
    bos = getattr(tokenizer, bos_name)
    if others := [end for end in eos_ids if end != tokenizer.eos_token_id]:
        engine.model_obj.register_forward_hook(partial(_merge_ends, tokenizer.eos_token_id, others))
    link.ready(guidance.__version__, dtype)

    def flush() -> None:
        start + "~ 0 ~ 0" + guidance.gen(max_tokens=1)  # It keeps the KV of one text, which this replaces.

    last = ""
    for waiting in link.backlog(flush):
        number = max(waiting, key=lambda number: len(commonprefix([last, _text(waiting[number])])))  # noqa: RUF071
        request = waiting.pop(number)
        last = _text(request)
        setattr(tokenizer, bos_name, bos if request.add_special_tokens else None)
        with link.failing(number):
            is_select = isinstance(request, ScoreRequest)
            link.reply(number, (_select if is_select else _generate)(start + last, request))


def _merge_ends(eos: int, others: list[int], _model: Any, _inputs: Any, output: Any) -> None:
    """It knows one end of text, so that one takes the logit of the likeliest."""
    output.logits[..., eos] = output.logits[..., [eos, *others]].amax(-1)
    output.logits[..., others] = -torch.inf


def _text(request: Request) -> str:
    return request.context if isinstance(request, ScoreRequest) else str(request.prompt)


def _generate(state: Any, request: Any) -> Generation:
    sampling = request.sampling
    if sampling.seed is not None:
        torch.manual_seed(sampling.seed)
        np.random.seed(sampling.seed % 2**32)  # 0.3.1 draws with NumPy.
    if extras := sampling.extras():
        state = state.with_sampling_params(extras)
    state += guidance.gen(
        "output",
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        regex=sampling.regex,
        stop=list(sampling.stop) or None,
    )
    # At its limit, 0.1.8 leaves the first character of the end-of-text token behind.
    text = state["output"] if IS_CURRENT else state["output"].removesuffix("<")
    return Generation(text, "stop", Usage())  # It does not say why it ended.


def _select(state: Any, request: Any) -> Scores:
    state += guidance.select(list(request.options), name="choice")
    return Scores((), Usage(), chosen=request.options.index(state["choice"]))
