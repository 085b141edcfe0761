"""llama.cpp's own server, on the same weights as GGUF."""

import asyncio
import json
import re
import socket
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import httpx2

from sglang_repro.baselines import recipes
from sglang_repro.baselines.base import Baseline, Model, own_program
from sglang_repro.baselines.process import Child
from sglang_repro.baselines.workers.link import option_tokens, prompt_reading, reads_prompt, scores_of
from sglang_repro.inputs.machine import usable_cores
from sglang_repro.inputs.pattern import translate
from sglang_repro.lang.backends.http import refusal
from sglang_repro.lang.backends.remote import RemoteBackend
from sglang_repro.protocol import (
    BackendError,
    GenerateRequest,
    Generation,
    OnProgress,
    ScoreRequest,
    Scores,
    Usage,
    require_integer,
)

GGUF_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
CPU_SLOTS, MOST_GPU_SLOTS, GPU_SLOT_TOKENS = 4, 64, 4096
GPU_MEMORY_SHARE = 0.85  # The rest is for its activations.


class LlamaCpp(Baseline, RemoteBackend):
    lacks: ClassVar[Mapping[str, str]] = {"images": "this adapter converts no vision tower for llama.cpp"}
    honours = ("repetition_penalty", "min_p", "logit_bias")  # Its other penalties count the prompt too.
    choices: ClassVar[Mapping[str, str]] = {
        "slots": "Each has its own KV and reuses its last prompt. Four were fastest on two cores. "
        "A GPU gets as many as its memory holds.",
        "select": "It gives no prompt log-probabilities, so a grammar makes it write each option's tokens "
        "after the cached context, and `n_probs` reports them.",
        "regex": "Translated into its grammar format.",
        "ignore_eos": "Its own, which bars the end-of-text token where the others write it and go on.",
        "flush": "The server is started afresh, since nothing else clears its prompt cache in memory.",
    }

    def __init__(
        self,
        model: Mapping[str, Any],
        binary: str | None,
        slots: int | None,
        timeout: float,
        dtype: str = "auto",
        quantization: str = "none",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if slots is not None:
            require_integer("system.slots", slots, 1)
        own, self._timeout = own_program(binary, "binary"), timeout
        self.model = Model(**model, dtype=dtype, quantization=quantization, plain_dtype="float16")
        slots, kv_tokens = _slots_and_tokens(self.model, slots)
        flags = {
            "--model": _gguf(self.model, own),
            "--threads": len(usable_cores()),
            "--parallel": slots,
            "--ctx-size": kv_tokens,
            "--n-gpu-layers": 999 if self.model.device == "cuda" else 0,
            **{f"--{name.replace('_', '-')}": value for name, value in (options or {}).items()},
            "--host": "127.0.0.1",
        }
        program = own or recipes.llama_server(self.model.device)
        self._command = [
            program,
            "--no-kv-unified",
            *(str(part) for pair in flags.items() for part in pair if part is not None),
        ]
        # Calls queue at the server, so one counts as hung only if no other is answered either.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx2.AsyncClient(timeout=None, limits=limits, trust_env=False)
        self._heard_at = 0.0
        RemoteBackend.__init__(self, self._client.aclose)
        version = self._start()["build_info"]
        build = "own" if own else f"llama-cpp-python {recipes.LLAMA_CPP_PYTHON}'s source, native"
        self.describe(version, self.model.dtype, build=build, slots=slots, kv_tokens=kv_tokens)

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        self.require_able(request)
        return self._submit(self._read(request) if reads_prompt(request) else self._generate(request))

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        self.require_able_to_score(request)
        return self._submit(self._score(request))

    def flush_cache(self) -> None:
        self.child.kill()
        self._start()

    def shutdown(self) -> None:
        RemoteBackend.shutdown(self)
        self.child.kill()

    def _start(self) -> dict[str, Any]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url, self.child = f"http://127.0.0.1:{port}", Child([*self._command, "--port", str(port)])
        deadline = time.monotonic() + self._timeout
        with httpx2.Client(base_url=self._url, trust_env=False) as http:
            while self.child.wait(timeout=0.05) is None and time.monotonic() < deadline:
                with suppress(httpx2.TransportError):
                    if http.get("/health").is_success:
                        properties: dict[str, Any] = http.get("/props").json()
                        return properties
        self.child.kill()
        raise BackendError(f"llama-server did not start: {self.child.last_words()}", self.child.log())

    async def _generate(self, request: GenerateRequest) -> Generation:
        sampling, tokenizer = request.sampling, self.model.tokenizer
        # It finds the ends of text by their names, and may miss one. Kept in the text, that can be a stop.
        eos_ids = [] if sampling.ignore_eos else self.model.eos_ids
        ends = [tokenizer.decode([end], specials=True) for end in eos_ids]
        body: dict[str, Any] = {
            "prompt": tokenizer.encode(str(request.prompt), request.add_special_tokens),
            "n_predict": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_k": max(sampling.top_k, 0),
            "top_p": sampling.top_p,
            "samplers": ["temperature", "top_k", "top_p", "min_p"],
            "min_p": sampling.min_p,
            "logit_bias": sampling.logit_bias,
            "seed": -1 if sampling.seed is None else sampling.seed,
            "stop": [*sampling.stop, *ends],
            "preserved_tokens": ends,
            "ignore_eos": sampling.ignore_eos,
        }
        if sampling.temperature == 0:
            body["samplers"], body["top_k"] = ["top_k"], 1
        if sampling.repetition_penalty != 1:
            body["samplers"].insert(0, "penalties")
            body["repeat_penalty"] = sampling.repetition_penalty
            body["repeat_last_n"] = self.model.config.context_length
        if sampling.regex is not None:
            body["grammar"] = grammar_of(sampling.regex)
        if sampling.json_schema is not None:
            body["json_schema"] = json.loads(sampling.json_schema)
        reply = await self._complete(body)
        if reply["truncated"] and reply["tokens_predicted"] < sampling.max_new_tokens:
            raise ValueError(
                "the output does not fit in one slot; lower system.slots or raise system.kv_tokens"
            )
        usage = Usage(reply["tokens_evaluated"], reply["timings"]["cache_n"], reply["tokens_predicted"])
        return Generation(reply["content"], "length" if reply["stop_type"] == "limit" else "stop", usage)

    async def _score(self, request: ScoreRequest) -> Scores:
        """One option after another, so that they stay on the slot that has their context."""
        options = option_tokens(request, self.model.tokenizer.encode)
        replies = [await self._force(whole, start, 1) for whole, start in options]
        logprobs = ([one["logprob"] for one in reply["completion_probabilities"]] for reply in replies)
        return scores_of(options, logprobs, sum(reply["timings"]["cache_n"] for reply in replies))

    async def _read(self, request: GenerateRequest) -> Generation:
        reply = await self._force(list(map(int, request.prompt)), 1, request.alternatives)
        tops = (one["top_logprobs"] for one in reply["completion_probabilities"])
        return prompt_reading(request, ([(one["id"], one["logprob"]) for one in top] for top in tops))

    async def _force(self, tokens: list[int], start: int, alternatives: int) -> dict[str, Any]:
        """Make it write the tokens from `start` on, and so report their log-probabilities."""
        forcing = "root ::= " + " ".join(f"<[{token}]>" for token in tokens[start:])
        body = {"prompt": tokens[:start], "n_predict": len(tokens) - start, "grammar": forcing}
        return await self._complete(body | {"n_probs": alternatives, "samplers": ["top_k"], "top_k": 1})

    async def _complete(self, body: dict[str, Any]) -> dict[str, Any]:
        sent_at, call = (
            time.monotonic(),
            asyncio.ensure_future(self._client.post(f"{self._url}/completion", json=body)),
        )
        try:
            while not (await asyncio.wait([call], timeout=1))[0]:
                if time.monotonic() - max(sent_at, self._heard_at) > self._timeout:
                    self.child.kill()
                    raise BackendError(
                        f"llama-server answered nothing for {self._timeout:g} s (system.timeout)"
                    )
            response, self._heard_at = call.result(), time.monotonic()
        except httpx2.TransportError as error:
            raise BackendError(f"llama-server's process ended: {self.child.last_words()}") from error
        finally:
            call.cancel()
        if not response.is_success:
            raise ValueError(refusal(response.status_code, response.text, "llama-server"))
        reply: dict[str, Any] = response.json()
        return reply


def _gguf(model: Model, own_server: Path | None) -> Path:
    if model.quantization != "int4":
        return recipes.gguf(model.folder, "q8_0" if model.quantization == "int8" else GGUF_TYPES[model.dtype])
    quantize = own_server.with_name("llama-quantize") if own_server else recipes.llama_quantize(model.device)
    if not quantize.is_file():
        raise ValueError(f"system.quantization=int4 needs llama-quantize beside system.binary, at {quantize}")
    return recipes.gguf_q4_k_m(model.folder, quantize)


def _slots_and_tokens(model: Model, slots: int | None) -> tuple[int, int]:
    if model.device == "cpu" and model.kv_tokens:
        return slots or CPU_SLOTS, model.kv_tokens
    context = model.config.context_length
    tokens = model.kv_tokens or model.kv_tokens_that_fit(GPU_MEMORY_SHARE)
    slots = slots or min(max(tokens // min(context, GPU_SLOT_TOKENS), CPU_SLOTS), MOST_GPU_SLOTS)
    return slots, min(tokens, slots * context)


def grammar_of(regex: str) -> str:
    spelling = translate(regex).spelling.replace("(?:", "(")
    return "root ::= " + re.sub(r"\\x\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", spelling)
