"""This project's own server, as a back end."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from typing import Any

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from sglang_repro.lang.backends.remote import RemoteBackend, refusal
from sglang_repro.protocol import (
    BackendError,
    GenerateRequest,
    Generation,
    Message,
    OptionScore,
    ScoreRequest,
    Scores,
    SystemInfo,
    TokenLogprob,
    Usage,
    Visual,
)
from sglang_repro.runtime.text.chat import ChatTemplate
from sglang_repro.runtime.vision.files import wire_fields

BUSY = (429, 503)
CONNECT_TIMEOUT_S = 5
LONGEST_RETRY_WAIT_S = 60


class RuntimeEndpoint(RemoteBackend):
    """The server may be silent for `timeout` seconds. If it is busy, it is tried `max_retries` more times."""

    def __init__(
        self, base_url: str, api_key: str | None = None, *, timeout: float = 600, max_retries: int = 8
    ) -> None:
        self._max_retries = max_retries
        self._client = httpx2.AsyncClient(
            base_url=base_url,
            headers={} if api_key is None else {"Authorization": f"Bearer {api_key}"},
            timeout=httpx2.Timeout(timeout, connect=CONNECT_TIMEOUT_S, pool=None),
            limits=httpx2.Limits(max_connections=256, max_keepalive_connections=256),
        )
        super().__init__(self._client.aclose)
        about = json.loads(self._submit(self._fetch("/get_model_info")).result())
        if "system" not in about:
            raise BackendError(f"{base_url} is not a server of this project; reach it through OpenAI(...)")
        self._info = replace(SystemInfo(**about["system"]), in_process=False)
        self._chat_template = ChatTemplate(**about["chat_template"])

    def submit_generate(
        self, request: GenerateRequest, on_progress: Callable[[Generation], None] | None = None
    ) -> Future[Generation]:
        return self._submit(self._generate(request, on_progress))

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        return self._submit(self._score(request))

    def submit_hint(self, prefix: str, visuals: Sequence[Visual] = ()) -> Future[str]:
        return self._submit(self._fetch("/generate", {"text": prefix, "hint": True, **wire_fields(visuals)}))

    def render_chat(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        return self._chat_template.render(messages, add_generation_prompt)

    def info(self) -> SystemInfo:
        return self._info

    def stats(self) -> dict[str, int]:
        families = text_string_to_metric_families(self._submit(self._fetch("/metrics")).result())
        return {
            family.name.removeprefix("sglang_"): int(family.samples[0].value)
            for family in families
            if family.type == "counter" and family.name.startswith("sglang_")
        }

    def flush_cache(self) -> None:
        self._submit(self._fetch("/flush_cache", {})).result()

    async def _generate(
        self, request: GenerateRequest, on_progress: Callable[[Generation], None] | None
    ) -> Generation:
        body = {
            "text" if isinstance(request.prompt, str) else "input_ids": request.prompt,
            "sampling_params": asdict(request.sampling),
            "return_logprob": request.logprobs,
            "logprob_start_len": request.prompt_logprobs_from,
            "top_logprobs_num": request.alternatives,
            "priority": request.priority,
            **wire_fields(request.visuals),
        }
        if on_progress is None:
            return _generation(json.loads(await self._fetch("/generate", body)))
        first_token_at, last = None, None
        async with self._open("/generate", body | {"stream": True}) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    first_token_at = first_token_at or self.clock.now()
                    last = replace(_generation(json.loads(line[6:])), first_token_at=first_token_at)
                    if not last.finish_reason:
                        on_progress(last)
        if last is None or not last.finish_reason:
            raise BackendError(f"{response.url} ended its stream before the call had finished")
        return last

    async def _score(self, request: ScoreRequest) -> Scores:
        body = {"text": request.context, "choices": request.options, **wire_fields(request.visuals)}
        reply = json.loads(await self._fetch("/score", body))
        options = tuple(OptionScore(None, _logprobs(entries)) for entries in reply["input_token_logprobs"])
        return Scores(options, Usage(reply["prompt_tokens"], reply["cached_tokens"], 0))

    async def _fetch(self, path: str, body: object = None) -> str:
        async with self._open(path, body) as response:
            await response.aread()
            return response.text

    @asynccontextmanager
    async def _open(self, path: str, body: object) -> AsyncIterator[httpx2.Response]:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            for retries_left in reversed(range(self._max_retries + 1)):
                async with self._client.stream(method, path, content=content) as response:
                    if response.is_success:
                        yield response
                        return
                    await response.aread()
                if response.status_code not in BUSY or not retries_left:
                    kind = ValueError if response.status_code in (400, 413) else BackendError
                    raise kind(refusal(response.status_code, response.text, str(response.url)))
                wait = response.headers.get("Retry-After", "")
                await asyncio.sleep(min(int(wait), LONGEST_RETRY_WAIT_S) if wait.isdecimal() else 1)
        except httpx2.TransportError as error:
            raise BackendError(f"no answer from {self._client.base_url}: {error!r}") from error


def _generation(reply: dict[str, Any]) -> Generation:
    if "error" in reply:
        raise BackendError(f"the server failed in mid-stream: {reply['error']['message']}")
    meta = reply["meta_info"]
    reason = meta["finish_reason"] or {}
    outputs = _logprobs(meta.get("output_token_logprobs", []), meta.get("output_top_logprobs"))
    forced = meta.get("output_token_forced", [False] * len(outputs))
    return Generation(
        reply["text"],
        reason.get("type"),
        Usage(meta["prompt_tokens"], meta["cached_tokens"], meta["completion_tokens"]),
        output_ids=tuple(reply["output_ids"]),
        matched_stop=reason.get("matched"),
        prompt_logprobs=_logprobs(meta.get("input_token_logprobs", []), meta.get("input_top_logprobs")),
        output_logprobs=tuple(replace(one, forced=flag) for one, flag in zip(outputs, forced, strict=True)),
    )


def _logprobs(entries: list[Any], tops: list[Any] | None = None) -> tuple[TokenLogprob, ...]:
    return tuple(
        TokenLogprob(token, logprob, _logprobs(tops[index]) if tops else (), text)
        for index, (logprob, token, text) in enumerate(entries)
    )
