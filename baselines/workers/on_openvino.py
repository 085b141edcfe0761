"""OpenVINO GenAI's pipeline, stepped here, so that calls join its running batch as on its server."""

import itertools
import random
import time
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
import torch

from sglang_repro.baselines.workers.link import (
    CANCEL,
    FLUSH,
    Link,
    continuation,
    cut_at_stop,
    likeliest_of,
    load_tokenizer,
    option_tokens,
    prompt_reading,
    reads_prompt,
    scores_of,
)
from sglang_repro.protocol import GenerateRequest, Generation, SamplingParams, ScoreRequest, Scores, Usage

BLOCK = 32  # Tokens in a block of its KV cache, on a CPU.
STEP_TOKENS = 1024  # Faster than its default of 256.
DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
CAPABILITIES = {"float32": "FP32", "bfloat16": "BF16", "float16": "FP16"}


@dataclass
class Call:
    prompt: list[int]
    sampling: SamplingParams
    is_hint: bool = False
    handle: Any = None
    """None while it is held back."""
    output: list[int] = field(default_factory=list)
    token_times: list[float] = field(default_factory=list)

    @cached_property
    def prefixes(self) -> list[int]:
        return _prefix_hashes(self.prompt)

    @cached_property
    def blocks(self) -> set[int]:
        return set(self.prefixes[BLOCK - 1 :: BLOCK])


def serve(
    link: Link, model: str, exported: str, eos_ids: list[int], kv_tokens: int, options: dict[str, Any]
) -> None:
    dtype = DTYPES[options["INFERENCE_PRECISION_HINT"]]
    # Without the instructions it would fail obscurely, or compute in float32 under another name.
    if CAPABILITIES[dtype] not in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise ValueError(f"OpenVINO cannot compute in {dtype} on this CPU; set system.dtype=float32")
    worker = Worker(link, model, exported, eos_ids, kv_tokens, options)
    link.ready(genai.__version__, dtype)
    worker.run()


class Worker:
    def __init__(
        self,
        link: Link,
        model: str,
        exported: str,
        eos_ids: list[int],
        kv_tokens: int,
        options: dict[str, Any],
    ) -> None:
        """Options in capitals are the device's properties; the others are the scheduler's."""
        self._link, self._exported, self._tokenizer = link, exported, load_tokenizer(model)
        self._eos_ids = set(eos_ids)
        self._properties = {name: value for name, value in options.items() if name.isupper()}
        self._scheduling = {"num_kv_blocks": kv_tokens // BLOCK, "max_num_batched_tokens": STEP_TOKENS} | {
            name: value for name, value in options.items() if not name.isupper()
        }
        self._names = itertools.count()
        self._calls: dict[int, Call] = {}
        self._computed: set[int] = set()
        self._ends: set[int] = set()  # Of finished calls, whose last blocks are partly filled.
        self._pipeline = self._open(caches=True)

    def run(self) -> None:
        while True:
            for number, content in self._link.receive(wait=not self._calls):
                with self._link.failing(number):
                    self._take(number, content)
            self._admit()
            if self._pipeline.has_non_finished_requests():
                self._pipeline.step()
            for number, call in list(self._calls.items()):
                if call.handle is not None:
                    with self._link.failing(number):
                        self._collect(number, call)

    def _open(self, *, caches: bool) -> Any:
        scheduling = genai.SchedulerConfig()
        for name, value in (self._scheduling | {"enable_prefix_caching": caches}).items():
            setattr(scheduling, name, value)
        return genai.ContinuousBatchingPipeline(self._exported, scheduling, "CPU", self._properties)

    def _take(self, number: int, content: Any) -> None:
        if content == FLUSH:
            self._link.reply(number, self._flush())
        elif content == CANCEL:
            if (call := self._calls.pop(number, None)) and call.handle is not None:
                call.handle.cancel()
        elif isinstance(content, tuple):
            if whole_blocks := content[1][: len(content[1]) // BLOCK * BLOCK]:
                self._calls[number] = Call(whole_blocks, SamplingParams(1, 0), is_hint=True)
            else:
                self._link.reply(number, None)
        elif isinstance(content, ScoreRequest):
            self._link.reply(number, self._score(content))
        elif reads_prompt(content):
            self._link.reply(number, self._read(content))
        else:
            prompt = self._tokenizer.encode(content.prompt, add_special_tokens=content.add_special_tokens)
            self._calls[number] = Call(prompt, content.sampling)

    def _flush(self) -> Any:
        """A new pipeline builds its kernels in its first steps, which must not fall in a timed repeat."""
        if self._computed:
            del self._pipeline
            self._pipeline, self._computed, self._ends = self._open(caches=True), set(), set()
            noise = [random.choices(range(len(self._tokenizer)), k=8 * count) for count in range(1, 9)]
            patterns = [
                SamplingParams(count, 0, regex="[0-9]*" if count == 1 else None) for count in range(1, 9)
            ]
            self._pipeline.generate(list(map(_tensor, noise)), list(map(self._settings, patterns)))

    def _admit(self) -> None:
        started = [call for call in self._calls.values() if call.handle is not None]
        coming = set().union(*(self._written_by(call) for call in started if len(call.output) < 2))
        for number, call in list(self._calls.items()):
            if call.handle is None and coming.isdisjoint(written := self._written_by(call)):
                with self._link.failing(number):
                    del self._calls[number]
                    settings = self._settings(call.sampling)
                    call.handle = self._pipeline.add_request(
                        next(self._names), _tensor(call.prompt), settings
                    )
                    self._calls[number] = call
                    coming |= written

    def _written_by(self, call: Call) -> set[int]:
        """Calls that go on from a partly filled block all write into it, and would read each other's keys."""
        return (call.blocks - self._computed) | self._ends.intersection(call.prefixes)

    def _settings(self, sampling: SamplingParams) -> Any:
        settings = genai.GenerationConfig()  # The pipeline's has the checkpoint's own settings.
        settings.max_new_tokens, settings.ignore_eos = sampling.max_new_tokens, sampling.ignore_eos
        settings.do_sample, settings.stop_token_ids = sampling.temperature > 0, self._eos_ids
        for name, value in sampling.extras().items():  # It has the same names.
            setattr(settings, name, value)
        if settings.do_sample:
            settings.temperature, settings.top_p = sampling.temperature, sampling.top_p
            settings.top_k = max(sampling.top_k, 0)
            settings.rng_seed = random.getrandbits(32) if sampling.seed is None else sampling.seed % 2**32
        if sampling.regex is not None:
            settings.structured_output_config = genai.StructuredOutputConfig(regex=sampling.regex)
        if sampling.json_schema is not None:
            settings.structured_output_config = genai.StructuredOutputConfig(json_schema=sampling.json_schema)
        return settings

    def _collect(self, number: int, call: Call) -> None:
        """Stops are found here: its own decode the output again with a model, which is slower."""
        known = len(call.output)
        while call.handle.can_read():
            call.output += [token for one in call.handle.read().values() for token in one.generated_ids]
        if len(call.output) > known:
            call.token_times.append(time.perf_counter())
        if call.output and not known:
            self._computed |= call.blocks | {0}
        if known < 2 <= len(call.output):  # Only its second step takes the block off offer.
            self._ends.difference_update(call.prefixes)
        status, sampling = call.handle.get_status(), call.sampling
        if status == genai.GenerationStatus.IGNORED:
            del self._calls[number]
            raise ValueError("the call does not fit in the KV cache; raise system.kv_tokens")
        has_ended = status != genai.GenerationStatus.RUNNING
        if has_ended or (sampling.stop and call.output):
            at_end = not sampling.ignore_eos and not self._eos_ids.isdisjoint(call.output[-1:])
            shown = call.output[:-1] if at_end else call.output
            text = continuation(self._tokenizer, call.prompt[-4:], shown)
            kept, reason = cut_at_stop(text, sampling.stop, len(shown) >= sampling.max_new_tokens)
            if has_ended or kept != text:
                self._calls.pop(number).handle.stop()
                if (len(call.prompt) + len(cached := call.output[:-1])) % BLOCK:
                    self._ends.add(reduce(_chained, cached, call.prefixes[-1]))
                usage = Usage(len(call.prompt), None, len(call.output))
                first = next(iter(call.token_times), None)
                reply = Generation(kept, reason, usage, first_token_at=first, token_times=call.token_times)
                self._link.reply(number, None if call.is_hint else reply)

    @cached_property
    def _uncached(self) -> Any:
        return self._open(caches=False)

    def _score(self, request: ScoreRequest) -> Scores:
        options, pipeline = option_tokens(request, self._tokenizer.encode), self._uncached
        echo = genai.GenerationConfig(max_new_tokens=0, echo=True, logprobs=1)
        handles = [pipeline.add_request(next(self._names), _tensor(whole), echo) for whole, _ in options]
        while pipeline.has_non_finished_requests():
            pipeline.step()
        echoed = (handle.read_all()[0].generated_log_probs for handle in handles)
        return scores_of(options, (own[start:] for own, (_, start) in zip(echoed, options, strict=True)))

    @cached_property
    def _bare_model(self) -> Any:
        """The pipeline lists no alternatives, so these come from the same model and properties without it."""
        return openvino.compile_model(f"{self._exported}/openvino_model.xml", "CPU", self._properties)

    def _read(self, request: GenerateRequest) -> Generation:
        tokens = np.array([request.prompt])
        inputs = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "position_ids": np.arange(tokens.size)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        (logits,) = self._bare_model.create_infer_request().infer(inputs)["logits"]
        return prompt_reading(request, likeliest_of(torch.from_numpy(logits), request.alternatives))


def _prefix_hashes(tokens: list[int]) -> list[int]:
    """For each token, a hash of it and all before it."""
    return list(itertools.accumulate(tokens, _chained, initial=0))[1:]


def _chained(earlier: int, token: int) -> int:
    return hash((earlier, token))


def _tensor(tokens: list[int]) -> Any:
    return openvino.Tensor(np.array([tokens], np.int64))
