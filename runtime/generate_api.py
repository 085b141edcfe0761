"""The arguments and results of `generate`, in the shape that SGLang's users know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sglang_repro.protocol import GenerateRequest, Generation, SamplingParams, TokenLogprob

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class GenerateArguments:
    requests: list[GenerateRequest]
    is_batch: bool


def parse_arguments(
    prompt: Any,
    sampling_params: Settings | Sequence[Settings] | None,
    input_ids: Any,
    return_logprob: bool,
    logprob_start_len: int | None,
    top_logprobs_num: int,
) -> GenerateArguments:
    if (prompt is None) == (input_ids is None):
        raise ValueError("give either a prompt or input_ids")
    prompts: list[Any]
    if input_ids is None:
        is_batch = isinstance(prompt, list | tuple)
        prompts = list(prompt) if is_batch else [prompt]
        if not all(isinstance(text, str) for text in prompts):
            raise ValueError("a prompt must be a string; give token ids as input_ids")
    else:
        if not isinstance(input_ids, list | tuple):
            raise ValueError("input_ids must be a list of integers, or a list of such lists")
        is_batch = bool(input_ids) and all(isinstance(ids, list | tuple) for ids in input_ids)
        prompts = [tuple(ids) for ids in (input_ids if is_batch else [input_ids])]

    if isinstance(sampling_params, list | tuple):
        if len(sampling_params) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts and {len(sampling_params)} sampling_params")
        samplings = [SamplingParams.from_dict(settings) for settings in sampling_params]
    else:
        shared: Any = {} if sampling_params is None else sampling_params
        samplings = [SamplingParams.from_dict(shared)] * len(prompts)

    start = logprob_start_len if return_logprob and logprob_start_len != -1 else None
    requests = [
        GenerateRequest(text, sampling, bool(return_logprob), start, top_logprobs_num)
        for text, sampling in zip(prompts, samplings, strict=True)
    ]
    return GenerateArguments(requests, is_batch)


def format_result(request: GenerateRequest, generation: Generation) -> dict[str, Any]:
    reason: dict[str, Any] | None = None
    if generation.finish_reason == "stop":
        reason = {"type": "stop", "matched": generation.matched_stop}
    elif generation.finish_reason == "length":
        reason = {"type": "length", "length": generation.usage.output_tokens}
    meta: dict[str, Any] = {
        "prompt_tokens": generation.usage.prompt_tokens,
        "completion_tokens": generation.usage.output_tokens,
        "cached_tokens": generation.usage.cached_tokens,
        "finish_reason": reason,
    }
    if request.logprobs:
        sides = {"input": generation.prompt_logprobs, "output": generation.output_logprobs}
        for side, entries in sides.items():
            meta[f"{side}_token_logprobs"] = _triples(entries)
            if request.alternatives:
                meta[f"{side}_top_logprobs"] = [_triples(entry.alternatives) for entry in entries]
        if request.prompt_logprobs_from == 0 and generation.prompt_ids:  # Nothing predicts the first token.
            meta["input_token_logprobs"].insert(0, (None, generation.prompt_ids[0], None))
            meta.get("input_top_logprobs", []).insert(0, None)
    return {"text": generation.text, "output_ids": list(generation.output_ids or ()), "meta_info": meta}


def _triples(entries: Sequence[TokenLogprob]) -> list[tuple[float | None, int, str | None]]:
    return [(entry.logprob, entry.token, None) for entry in entries]
