"""The arguments and results of `generate`, in the shape that SGLang's users know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sglang_repro.inputs.images import VisualReader
from sglang_repro.protocol import (
    GenerateRequest,
    Generation,
    Origin,
    SamplingParams,
    generation_meta,
    require_integer,
)
from sglang_repro.runtime.features.sessions import session_turn

Settings = Mapping[str, Any]

MAX_SAMPLES = 128


@dataclass(frozen=True)
class GenerateArguments:
    requests: list[GenerateRequest]
    is_batch: bool

    def result(self, index: int, generation: Generation) -> dict[str, Any]:
        return {
            "text": generation.text,
            **({} if generation.reasoning is None else {"reasoning_content": generation.reasoning}),
            "output_ids": list(generation.output_ids or ()),
            "meta_info": generation_meta(self.requests[index], generation),
        }

    def update(self, index: int, generation: Generation) -> dict[str, Any]:
        """A streamed result, which in a batch says whose it is."""
        return self.result(index, generation) | ({"index": index} if self.is_batch else {})

    def results(self, generations: Sequence[Generation]) -> Any:
        results = [self.result(index, generation) for index, generation in enumerate(generations)]
        return results if self.is_batch else results[0]


def parse_arguments(
    prompt: Any = None,
    sampling_params: Any = None,
    *,
    input_ids: Any = None,
    image_data: Any = None,
    video_data: Any = None,
    reader: VisualReader | None = None,
    origin: Origin = Origin(),
    return_logprob: bool = False,
    logprob_start_len: int | None = None,
    top_logprobs_num: int = 0,
    priority: int = 0,
    lora_path: Any = None,
    cache_salt: Any = None,
    session_params: Any = None,
    reasoning_parser: str | None = None,
) -> GenerateArguments:
    prompts, is_batch = _prompts(prompt, input_ids)
    if not isinstance(sampling_params, list | tuple):
        samplings = [_sampling(sampling_params)] * len(prompts)
    elif len(sampling_params) == len(prompts):
        samplings = list(map(_sampling, sampling_params))
    else:
        raise ValueError(f"there are {len(prompts)} prompts and {len(sampling_params)} sampling_params")

    requests, reader = [], reader or VisualReader(allow_paths=True)
    images, videos = (_sources_of_each(data, len(prompts), is_batch) for data in (image_data, video_data))
    adapters = _one_each("lora_path", lora_path, len(prompts))
    salts = _one_each("cache_salt", cache_salt, len(prompts))
    sessions = list(map(session_turn, _one_each("session_params", session_params, len(prompts))))
    for index, (text, (sampling, count)) in enumerate(zip(prompts, samplings, strict=True)):
        start = logprob_start_len if return_logprob and logprob_start_len != -1 else None
        if return_logprob and start is None and sampling.max_new_tokens == 0:
            start = 0  # There is nothing else to report.
        request = GenerateRequest(
            *(text, sampling, bool(return_logprob), start, top_logprobs_num),
            visuals=reader.read(images[index], videos[index]),
            origin=replace(origin, priority=priority, lora_path=adapters[index], cache_salt=salts[index]),
            session=sessions[index],
            reasoning_parser=reasoning_parser,
        )
        requests += samples(request, count)
    return GenerateArguments(requests, is_batch or len(requests) > 1)


def samples(request: GenerateRequest, count: int) -> list[GenerateRequest]:
    """`n` samples of one prompt. A seed counts up, so that they differ and can be repeated."""
    require_integer("n", count, 1)
    if count > MAX_SAMPLES:
        raise ValueError(f"n must be at most {MAX_SAMPLES}, not {count}")
    seed = request.sampling.seed
    if seed is None:
        return [request] * count
    return [
        replace(request, sampling=replace(request.sampling, seed=seed + number)) for number in range(count)
    ]


def _one_each(name: str, given: Any, prompts: int) -> list[Any]:
    entries = list(given) if isinstance(given, list | tuple) else [given] * prompts
    if len(entries) != prompts:
        raise ValueError(f"there are {prompts} prompts and {len(entries)} entries of {name}")
    return entries


def _sources_of_each(data: Any, prompts: int, is_batch: bool) -> list[list[Any]]:
    """A prompt takes a source or a list of them; a batch, an entry for each prompt or one for all."""
    entries = _one_each("image_data or video_data", data if is_batch else [data], prompts)
    return [[] if one is None else list(one) if isinstance(one, list | tuple) else [one] for one in entries]


def _sampling(settings: Any) -> tuple[SamplingParams, int]:
    if isinstance(settings, Mapping) and settings.get("n") is not None:
        return SamplingParams.from_dict({**settings, "n": None}), settings["n"]
    return SamplingParams.from_dict({} if settings is None else settings), 1


def _prompts(prompt: Any, input_ids: Any) -> tuple[list[Any], bool]:
    if (prompt is None) == (input_ids is None):
        raise ValueError("give either a prompt or input_ids")
    if input_ids is None:
        is_batch = isinstance(prompt, list | tuple)
        texts = list(prompt) if is_batch else [prompt]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("a prompt must be a string; give token ids as input_ids")
        return texts, is_batch
    if not isinstance(input_ids, list | tuple):
        raise ValueError("input_ids must be a list of integers, or a list of such lists")
    is_batch = bool(input_ids) and all(isinstance(ids, list | tuple) for ids in input_ids)
    return [tuple(ids) for ids in (input_ids if is_batch else [input_ids])], is_batch
