"""vLLM's engine, stepped here, so that calls join its running batch as they would on its server."""

import io
import itertools
import time
from collections.abc import Generator
from typing import Any

import vllm
from PIL import Image
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from sglang_repro.baselines.workers.link import (
    CANCEL,
    FLUSH,
    Link,
    Request,
    as_images,
    load_tokenizer,
    option_tokens,
    prompt_reading,
    reads_prompt,
    scores_of,
)
from sglang_repro.protocol import GenerateRequest, Generation, ScoreRequest, Usage

Job = Generator[list[tuple[Any, Any]], list[Any], Any]
"""Yields prompts with their settings, is sent their outputs, and returns the reply."""


def serve(link: Link, eos_ids: list[int], **engine_arguments: Any) -> None:
    llm = vllm.LLM(**engine_arguments)
    link.ready(vllm.__version__, engine_arguments["dtype"])
    folder, caches = engine_arguments["model"], engine_arguments["enable_prefix_caching"]
    Worker(link, llm, folder, eos_ids, caches).run()


class Worker:
    def __init__(self, link: Link, llm: Any, folder: str, eos_ids: list[int], caches: bool) -> None:
        self._link, self._llm, self._engine, self._caches = link, llm, llm.llm_engine, caches
        self._encode, self._eos_ids = load_tokenizer(folder).encode, eos_ids
        self._names = map(str, itertools.count())
        self._jobs: dict[int, tuple[Job, dict[str, Any]]] = {}
        self._owners: dict[str, int] = {}
        self._token_times: dict[str, list[float]] = {}

    def run(self) -> None:
        while True:
            for number, content in self._link.receive(wait=not self._jobs):
                if content == FLUSH:
                    self._llm.reset_prefix_cache()
                    self._llm.reset_mm_cache()
                    self._engine.reset_encoder_cache()
                    self._link.reply(number, None)
                elif content == CANCEL:
                    self._engine.abort_request(list(self._jobs.pop(number, (None, {}))[1]))
                else:
                    self._resume(number, self._job(content), None)
            for output in self._engine.step() if self._engine.has_unfinished_requests() else ():
                self._token_times.setdefault(output.request_id, []).append(time.perf_counter())
                if output.finished:
                    self._collect(output)

    def _collect(self, output: Any) -> None:
        output.token_times = self._token_times.pop(output.request_id)
        if (number := self._owners.pop(output.request_id)) in self._jobs:
            job, outputs = self._jobs[number]
            outputs[output.request_id] = output
            if None not in outputs.values():
                del self._jobs[number]
                self._resume(number, job, list(outputs.values()))

    def _resume(self, number: int, job: Job, outputs: Any) -> None:
        with self._link.failing(number):
            try:
                prompts = {next(self._names): prompt for prompt in job.send(outputs)}
            except StopIteration as stop:
                self._link.reply(number, stop.value)
                return
            for name, (prompt, settings) in prompts.items():
                self._engine.add_request(name, prompt, settings)
                self._owners[name] = number
            self._jobs[number] = job, dict.fromkeys(prompts)

    def _job(self, request: Request) -> Job:
        if isinstance(request, ScoreRequest):
            return self._score(request)
        return self._read(request) if reads_prompt(request) else self._generate(request)

    def _read(self, request: GenerateRequest) -> Job:
        settings = vllm.SamplingParams(max_tokens=1, prompt_logprobs=request.alternatives, detokenize=False)
        (output,) = yield [({"prompt_token_ids": list(request.prompt)}, settings)]
        return prompt_reading(
            request,
            ([(token, one.logprob) for token, one in top.items()] for top in output.prompt_logprobs[1:]),
        )

    def _generate(self, request: GenerateRequest) -> Job:
        sampling = request.sampling
        constraint = (
            {"regex": sampling.regex} if sampling.json_schema is None else {"json": sampling.json_schema}
        )
        settings = vllm.SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=sampling.seed,
            stop=list(sampling.stop),
            ignore_eos=sampling.ignore_eos,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            repetition_penalty=sampling.repetition_penalty,
            min_p=sampling.min_p,
            min_tokens=min(sampling.min_new_tokens, sampling.max_new_tokens),
            stop_token_ids=[*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._eos_ids)],
            logit_bias=dict(sampling.logit_bias) or None,
            structured_outputs=StructuredOutputsParams(**constraint) if sampling.is_constrained else None,
            output_kind=RequestOutputKind.CUMULATIVE,
        )
        (output,) = yield [(self._prompt(request) | _salt(request), settings)]
        (completion,) = output.outputs
        usage = Usage(len(output.prompt_token_ids), output.num_cached_tokens, len(completion.token_ids))
        times = output.token_times
        return Generation(
            completion.text, completion.finish_reason, usage, first_token_at=times[0], token_times=times
        )

    def _prompt(self, request: GenerateRequest) -> dict[str, Any]:
        text, files = as_images(request)
        prompt = {"prompt_token_ids": self._encode(text, add_special_tokens=request.add_special_tokens)}
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        return prompt | ({"multi_modal_data": {"image": images}} if images else {})

    def _score(self, request: ScoreRequest) -> Job:
        """By default a request for the prompt's log-probabilities bypasses the cache. Told to read it, vLLM
        gives them only past the cached part, so an option that this cuts into is scored again without.
        """
        options = option_tokens(request, self._encode)

        def scoring(whole: list[int], reads_cache: bool) -> tuple[Any, Any]:
            settings = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False, temperature=0)
            settings.skip_reading_prefix_cache = not reads_cache
            return {"prompt_token_ids": whole} | _salt(request), settings

        outputs = yield [scoring(whole, self._caches) for whole, _ in options]
        if cut := [at for at, (_, start) in enumerate(options) if outputs[at].num_cached_tokens >= start]:
            for at, again in zip(cut, (yield [scoring(options[at][0], False) for at in cut]), strict=True):
                outputs[at] = again
        logprobs = (
            [output.prompt_logprobs[at][whole[at]].logprob for at in range(start - len(whole), 0)]
            for (whole, start), output in zip(options, outputs, strict=True)
        )
        return scores_of(options, logprobs, sum(output.num_cached_tokens for output in outputs))


def _salt(request: Request) -> dict[str, Any]:
    return {"cache_salt": request.origin.cache_salt} if request.origin.cache_salt else {}
