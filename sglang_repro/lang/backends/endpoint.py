"""This project's own server, as a back end."""

import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from sglang_repro.inputs.chat_template import ChatTemplate
from sglang_repro.inputs.images import wire_fields
from sglang_repro.lang.backends.http import Http, bearer
from sglang_repro.lang.backends.remote import HttpBackend
from sglang_repro.lang.backends.streams import TokenTimer
from sglang_repro.protocol import (
    ORIGIN_TERMS,
    BackendError,
    GenerateRequest,
    Generation,
    Message,
    OnProgress,
    OptionScore,
    Origin,
    ScoreRequest,
    Scores,
    SystemInfo,
    TokenLogprob,
    Usage,
    Visual,
)


class RuntimeEndpoint(HttpBackend):
    def __init__(
        self, base_url: str, api_key: str | None = None, *, timeout: float = 600, max_retries: int = 3
    ) -> None:
        super().__init__(Http(base_url, bearer(api_key), timeout, max_retries))
        self._http.waits_for_own_calls = True  # So a batch may be wider than the server's queue.
        about = self._submit(self._http.json("/get_model_info")).result()
        if "system" not in about:
            raise BackendError(
                f"{self._http.base_url} is not a server of this project; reach it through OpenAI(...)"
            )
        self._info = replace(SystemInfo(**about["system"]), in_process=False)
        self.chat_template = ChatTemplate(**about["chat_template"])
        self.reasoning_parser: str | None = about.get("reasoning_parser")
        self._client = secrets.token_hex(4)  # Other clients number their programs as this one does.

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        return self._submit(self._generate(request, on_progress))

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        return self._submit(self._score(request))

    def submit_hint(
        self,
        prefix: str,
        visuals: Sequence[Visual] = (),
        origin: Origin = Origin(),
        add_special_tokens: bool = True,
    ) -> Future[str]:
        like = GenerateRequest(
            prefix, visuals=tuple(visuals), origin=origin, add_special_tokens=add_special_tokens
        )
        return self._submit(
            self._http.text("/generate", {"text": prefix, "hint": True} | self._common_fields(like))
        )

    def end_program(self, program: str) -> None:
        with suppress(RuntimeError):  # It has been shut down.
            self._submit(self._http.text("/end_program", {"program": f"{self._client}/{program}"}))

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        return self.chat_template.render(messages, add_generation_prompt, chat_template_kwargs)

    def info(self) -> SystemInfo:
        return self._info

    def stats(self) -> dict[str, int]:
        families = text_string_to_metric_families(self._submit(self._http.text("/metrics")).result())
        return super().stats() | {
            family.name.removeprefix("sglang_"): int(family.samples[0].value)
            for family in families
            if family.type == "counter" and family.name.startswith("sglang_")
        }

    def flush_cache(self) -> None:
        self._submit(self._http.text("/flush_cache", {})).result()

    def _common_fields(self, request: GenerateRequest | ScoreRequest) -> dict[str, Any]:
        origin = asdict(request.origin)
        origin["program"] = origin["program"] and f"{self._client}/{origin['program']}"
        return {
            **{name: origin.pop(name) for name in ORIGIN_TERMS},
            "origin": origin,
            "add_special_tokens": request.add_special_tokens,
            "splices": list(map(astuple, request.splices)),
            **wire_fields(request.visuals),
        }

    async def _generate(self, request: GenerateRequest, on_progress: OnProgress) -> Generation:
        body = {
            "text" if isinstance(request.prompt, str) else "input_ids": request.prompt,
            "sampling_params": asdict(request.sampling),
            "return_logprob": request.logprobs,
            "logprob_start_len": request.prompt_logprobs_from,
            "top_logprobs_num": request.alternatives,
            "reasoning_parser": request.reasoning_parser,
            "session_params": request.session and asdict(request.session),
            **self._common_fields(request),
        }
        if on_progress is None:
            return _generation(await self._http.json("/generate", body))
        timer, last = TokenTimer(self.clock.now()), Generation("", None, Usage())

        def on_event(event: dict[str, Any], at: float) -> bool:
            nonlocal last
            before, last = last, _generation(event)
            count, is_end = last.usage.output_tokens, bool(last.finish_reason)
            has_output = (last.text, last.reasoning or "") != (before.text, before.reasoning or "")
            has_moved = timer.add(at, has_output=has_output, count=count, is_end=is_end)
            if not is_end:
                on_progress(timer.timed(last))
            return has_moved

        await self._http.stream("/generate", body | {"stream": True}, on_event)
        if not last.finish_reason:
            raise BackendError("the server ended its stream before the call had finished")
        return timer.timed(last)

    async def _score(self, request: ScoreRequest) -> Scores:
        body = {"text": request.context, "choices": request.options, **self._common_fields(request)}
        reply = await self._http.json("/score", body)
        options = tuple(OptionScore(None, _logprobs(entries)) for entries in reply["input_token_logprobs"])
        return Scores(options, Usage(reply["prompt_tokens"], reply["cached_tokens"], 0))


def _generation(reply: dict[str, Any]) -> Generation:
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
        id=meta.get("id"),
        reasoning=reply.get("reasoning_content"),
    )


def _logprobs(entries: list[Any], tops: list[Any] | None = None) -> tuple[TokenLogprob, ...]:
    return tuple(
        TokenLogprob(token, logprob, _logprobs(tops[index]) if tops else (), text)
        for index, (logprob, token, text) in enumerate(entries)
    )
