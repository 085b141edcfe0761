"""Requests and replies in OpenAI's formats."""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from sglang_repro.inputs.images import data_url
from sglang_repro.lang.backends.openai_dialect import NEUTRAL
from sglang_repro.lang.backends.streams import TokenTimer
from sglang_repro.protocol import (
    NO_ROLE,
    BackendError,
    GenerateRequest,
    Generation,
    Message,
    SamplingParams,
    ScoreRequest,
    TokenLogprob,
    Unsupported,
    Usage,
    Visual,
    marks_of,
)

REASONING = ("reasoning_content", "reasoning")
OTHER_OUTPUT = ("tool_calls", "function_call", "refusal")
# Any other, such as "abort" or "content_filter", is a call that failed.
FINISHES: dict[str | None, Literal["stop", "length"]] = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence"), "stop"),
    "length": "length",
}


def sampling_fields(sampling: SamplingParams) -> dict[str, Any]:
    fields: dict[str, Any] = {name: getattr(sampling, name) for name in ("temperature", *NEUTRAL)}
    fields["max_tokens"] = sampling.max_new_tokens
    for name in ("seed", "stop", "ignore_eos", "regex"):
        if getattr(sampling, name) != getattr(SamplingParams, name):
            fields[name] = getattr(sampling, name)
    fields |= sampling.extras()
    if sampling.min_new_tokens:
        fields["min_tokens"] = fields.pop("min_new_tokens")
    if sampling.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias}
    if sampling.regex is not None:  # `regex` is SGLang's field. These are vLLM's, now and before 0.12.
        fields |= {"structured_outputs": {"regex": sampling.regex}, "guided_regex": sampling.regex}
    if sampling.json_schema is not None:
        schema = {"name": "output", "schema": json.loads(sampling.json_schema), "strict": True}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def routing_fields(request: GenerateRequest | ScoreRequest) -> dict[str, Any]:
    """An adapter is a model to vLLM, which would pass over SGLang's `lora_path` in silence."""
    terms = request.origin.terms()
    return terms | {"model": terms["lora_path"]} if "lora_path" in terms else terms


def conversation(request: GenerateRequest) -> tuple[dict[str, Any], str]:
    """The messages and tools to send, and what the program has written of the reply."""
    roles = [message["role"] for message in request.messages]
    if roles[-1:] != ["assistant"] or NO_ROLE in roles:
        raise Unsupported("a chat API takes text only inside roles, and a gen only inside assistant(...)")
    messages: list[dict[str, Any]] = [dict(message) for message in request.messages[:-1]]
    if request.visuals:
        visuals, marks = iter(request.visuals), marks_of(request.visuals)
        messages = [one | {"content": list(_parts(marks.split(one["content"]), visuals))} for one in messages]
    body: dict[str, Any] = {"messages": messages}
    if request.tools:
        body["tools"] = list(map(dict, request.tools))
    if request.chat_template_kwargs:
        body["chat_template_kwargs"] = dict(request.chat_template_kwargs)
    return body, request.messages[-1]["content"]


def plain_chat(messages: Sequence[Message], add_generation_prompt: bool) -> str:
    turns = "".join(f"{message['role'].upper()}: {message['content']}\n" for message in messages)
    return turns + "ASSISTANT: " * add_generation_prompt


def _parts(texts: list[str], visuals: Iterator[Visual]) -> Iterator[dict[str, Any]]:
    """The API has no part for a video's frames, so they go as images."""
    for index, piece in enumerate(texts):
        if index:
            if (visual := next(visuals, None)) is None:
                raise ValueError("the prompt has more marks than images and videos")
            yield from (
                {"type": "image_url", "image_url": {"url": data_url(frame)}} for frame in visual.frames
            )
        if piece:
            yield {"type": "text", "text": piece}


class ReplyReader:
    """Adds up a reply of either route, whole or in chunks."""

    def __init__(self, sent_at: float = 0.0) -> None:
        self.text, self.usage = "", Usage()
        self.finish_reason: str | None = None
        self._logprobs: list[TokenLogprob] = []
        self._timer = TokenTimer(sent_at)
        self.model: str | None = None
        self._reasoning_tokens, self._reasoning = 0, ""
        # JSON escapes an emoji as two halves, which may come in two chunks.
        self._characters = codecs.getincrementaldecoder("utf-16-le")("replace")

    def add(self, reply: dict[str, Any], at: float | None = None) -> bool:
        """`at` is when a chunk was read. Returns whether the call has got further."""
        count, has_output = None, False
        self.model = reply.get("model") or self.model
        if usage := reply.get("usage"):
            self.usage = read_usage(reply)
            details = usage.get("completion_tokens_details") or {}
            self._reasoning_tokens = details.get("reasoning_tokens") or 0
        for choice in reply.get("choices") or []:
            message = choice.get("delta") or choice.get("message") or {}
            text, logprobs = choice.get("text") or message.get("content") or "", read_logprobs(choice)
            self.text += self._characters.decode(text.encode("utf-16-le", "surrogatepass"))
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            self._logprobs += logprobs
            self._reasoning += (reasons := str(next(filter(None, map(message.get, REASONING)), "")))
            has_output |= bool(text or logprobs or reasons or any(map(message.get, OTHER_OUTPUT)))
            count = self.usage.output_tokens if usage else None
        is_end = bool(self.finish_reason)
        return at is not None and self._timer.add(at, has_output=has_output, count=count, is_end=is_end)

    def generation(self, *, final: bool = True) -> Generation:
        if final and self.finish_reason not in FINISHES:
            raise BackendError(f"the API's reply did not finish (finish_reason={self.finish_reason})")
        reply = Generation(
            self.text,
            FINISHES[self.finish_reason] if final else None,
            self.usage,
            output_logprobs=tuple(self._logprobs),
            reasoning=self._reasoning.encode("utf-16", "surrogatepass").decode("utf-16", "replace") or None,
        )
        return self._timer.timed(reply, hidden=0 if self._reasoning else self._reasoning_tokens)


def read_usage(reply: dict[str, Any]) -> Usage:
    """Some servers leave out a count of 0, which the total gives away."""
    usage = reply.get("usage") or {}
    prompt, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if output is None and prompt is not None and usage.get("total_tokens") == prompt:
        output = 0
    return Usage(prompt, (usage.get("prompt_tokens_details") or {}).get("cached_tokens"), output)


def read_logprobs(choice: dict[str, Any]) -> list[TokenLogprob]:
    """An API names its tokens by their text alone."""
    listed = choice.get("logprobs") or {}
    if "content" in listed:
        return [_chat_entry(entry) for entry in listed["content"] or []]
    tokens = listed.get("tokens") or []
    tops = listed.get("top_logprobs") or [None] * len(tokens)
    forced = listed.get("forced") or [False] * len(tokens)
    entries = zip(tokens, listed.get("token_logprobs") or [], tops, forced, strict=True)
    return [
        TokenLogprob(
            None, logprob, tuple(TokenLogprob(None, p, text=t) for t, p in (top or {}).items()), text, flag
        )
        for text, logprob, top, flag in entries
    ]


def _chat_entry(entry: dict[str, Any]) -> TokenLogprob:
    alternatives = tuple(map(_chat_entry, entry.get("top_logprobs") or []))
    return TokenLogprob(None, entry["logprob"], alternatives, entry["token"], entry.get("forced", False))
