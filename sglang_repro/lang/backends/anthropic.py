"""`system=anthropic`: Anthropic's Messages API, for replaying a log with its cache breakpoints."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, ClassVar, Literal

from sglang_repro.lang.backends.http import Http
from sglang_repro.lang.backends.openai_wire import conversation, plain_chat
from sglang_repro.lang.backends.remote import HttpBackend
from sglang_repro.lang.backends.streams import TokenTimer
from sglang_repro.protocol import (
    BackendError,
    GenerateRequest,
    Generation,
    Message,
    OnProgress,
    ScoreRequest,
    Scores,
    SystemInfo,
    Unsupported,
    Usage,
    refuse_extras,
)

API = "Anthropic's API"
WARNINGS = (
    f"{API} has no flush, so its cache may be warm.",
    f"{API} is sent no temperature or other sampling setting, so the model's own apply.",
)
FINISHES: dict[str | None, Literal["stop", "length"]] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
}
Block = dict[str, Any]


class Anthropic(HttpBackend):
    takes_cache_control = True
    lacks: ClassVar[Mapping[str, str]] = {
        need: f"system=anthropic takes no {need}" for need in ("regex", "images")
    }

    def __init__(self, model_name: str, base_url: str, timeout: float = 600, max_retries: int = 2) -> None:
        headers = {"anthropic-version": "2023-06-01"}
        headers |= {"x-api-key": key} if (key := os.environ.get("ANTHROPIC_API_KEY")) else {}
        self._model = model_name
        super().__init__(Http(base_url, headers, timeout, max_retries))
        self._path = "/messages" if self._http.base_url.endswith("/v1") else "/v1/messages"

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        refuse_extras(request, API, ["cache_salt"])
        is_text = isinstance(request.prompt, str) and not request.visuals
        if not is_text or request.logprobs or request.sampling.is_constrained:
            raise Unsupported(f"{API} takes plain text, with no constraint and no log-probabilities")
        if request.messages and conversation(request)[1]:
            raise Unsupported(f"{API} cannot continue a reply; start the assistant's turn with the gen")
        return self._submit(self._generate({"model": self._model, **body_of(request)}, on_progress))

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        raise Unsupported(f"{API} cannot score the choices of a select")

    def render_chat(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        return plain_chat(messages, add_generation_prompt)

    def info(self) -> SystemInfo:
        return SystemInfo(None, None, None, {"path": self._model}, {"cache": "warm"}, WARNINGS, False)

    def flush_cache(self) -> None:
        return

    async def _generate(self, body: dict[str, Any], on_progress: OnProgress) -> Generation:
        timer, counts = TokenTimer(self.clock.now()), dict[str, int]()
        text, reason = "", None

        def on_event(event: dict[str, Any], at: float) -> bool:
            nonlocal text, reason
            delta, usage = event.get("delta") or {}, event.get("message", event).get("usage") or {}
            counts.update({name: total for name, total in usage.items() if total is not None})
            text, reason = text + delta.get("text", ""), delta.get("stop_reason") or reason
            has_output = event.get("type") == "content_block_delta"
            has_moved = timer.add(at, has_output=has_output, count=None, is_end=bool(reason))
            if on_progress and has_output:
                on_progress(timer.timed(Generation(text, None, Usage())))
            return has_moved

        await self._http.stream(self._path, body, on_event)
        if reason not in FINISHES:
            raise BackendError(f"the API's reply did not finish (stop_reason={reason})")
        read, prompt, output = map(counts.get, ("cache_read_input_tokens", "input_tokens", "output_tokens"))
        if prompt is not None:  # That count leaves out what the cache read or wrote.
            prompt += (read or 0) + counts.get("cache_creation_input_tokens", 0)
        return timer.timed(Generation(text, FINISHES[reason], Usage(prompt, read, output)))


def body_of(request: GenerateRequest) -> dict[str, Any]:
    """Messages come in OpenAI's shapes. A `cache_control` on one goes to its last block."""
    # The API has no salts, so one keeps its prompts apart as their first text.
    system: list[Block] = [{"type": "text", "text": salt}] if (salt := request.origin.cache_salt) else []
    turns: list[dict[str, Any]] = []
    ids: dict[str, str] = {}
    messages: Sequence[Message] = request.messages or [{"role": "user", "content": request.prompt}]
    for message in messages:
        role, text = "assistant" if message["role"] == "assistant" else "user", message["content"]
        texts = [{"type": "text", "text": text}] * bool(text.strip())  # It refuses a blank one.
        if message["role"] == "system" and not turns:
            blocks = system
        else:
            turns += [{"role": role, "content": []}] * (not turns or turns[-1]["role"] != role)
            blocks = turns[-1]["content"]
        if message["role"] == "tool":
            called = ids.get(given := message.get("tool_call_id", ""), given)
            if not blocks or blocks[-1].get("tool_use_id") != called:
                blocks.append({"type": "tool_result", "tool_use_id": called, "content": []})
            blocks[-1]["content"] += texts
        else:
            blocks += [*texts, *(_tool_use(call, ids) for call in message.get("tool_calls") or ())]
        if blocks:
            blocks[-1] |= _breakpoint(message)
    optional = {
        "system": system,
        "tools": list(map(_tool, request.tools)),
        "stop_sequences": request.sampling.stop,
    }
    return {
        "max_tokens": request.sampling.max_new_tokens,
        "stream": True,
        "messages": [turn for turn in turns if turn["content"]],
        **{name: value for name, value in optional.items() if value},
    }


def _tool_use(call: Mapping[str, Any], ids: dict[str, str]) -> Block:
    """The API refuses an id that is repeated or oddly spelled, and arguments that are not an object."""
    given, arguments = call.get("id", ""), call["function"].get("arguments")
    is_fit = given not in ids and re.fullmatch(r"[\w-]+", given, re.ASCII)
    own = given if is_fit else f"toolu_{len(ids)}"
    ids[given] = ids[own] = own
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    arguments = arguments if isinstance(arguments, dict) else {}
    return {"type": "tool_use", "id": own, "name": call["function"]["name"], "input": arguments}


def _tool(tool: Mapping[str, Any]) -> Block:
    function = tool.get("function", tool)
    schema = function.get("parameters") or function.get("input_schema") or {"type": "object"}
    described = {name: function[name] for name in ("name", "description") if function.get(name)}
    return described | {"input_schema": schema} | _breakpoint(tool)


def _breakpoint(marked: Mapping[str, Any]) -> Block:
    return {"cache_control": marked["cache_control"]} if "cache_control" in marked else {}
