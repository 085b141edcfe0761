"""The arguments and results of `generate`, in the shape that SGLang's users know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sglang_repro.protocol import GenerateRequest, Generation, SamplingParams, generation_meta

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
    return {
        "text": generation.text,
        "output_ids": list(generation.output_ids or ()),
        "meta_info": generation_meta(request, generation),
    }
