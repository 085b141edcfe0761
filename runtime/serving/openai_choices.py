"""A generation as OpenAI's `choices`. Each call of `next_part` gives what is new since the last."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from sglang_repro.protocol import GenerateRequest, Generation, TokenLogprob
from sglang_repro.runtime.serving.call_reader import CallPart
from sglang_repro.runtime.serving.message_reader import MessageReader


class Choice(ABC):
    def __init__(self, index: int, request: GenerateRequest) -> None:
        self._index, self._request = index, request
        self._started = False
        self._tokens = 0

    def new_logprobs(self, generation: Generation) -> int:
        """How many the next part lists, counting alternatives."""
        echoed = 0 if self._started else len(generation.prompt_logprobs)
        return (echoed + len(generation.output_logprobs) - self._tokens) * (1 + self._request.alternatives)

    def next_part(self, generation: Generation) -> dict[str, Any] | None:
        tokens = generation.output_logprobs[self._tokens :]
        is_due = bool(not self._started or tokens or generation.finish_reason)
        part = self._part(generation, tokens, is_due)
        self._started, self._tokens = True, len(generation.output_logprobs)
        return part and {"index": self._index, "finish_reason": generation.finish_reason, **part}

    @abstractmethod
    def _part(
        self, generation: Generation, tokens: Sequence[TokenLogprob], is_due: bool
    ) -> dict[str, Any] | None:
        """None if there is no new text, unless a part is due anyway."""


class CompletionChoice(Choice):
    def __init__(self, index: int, request: GenerateRequest, prompt: str, echo: bool) -> None:
        super().__init__(index, request)
        self._echoed = prompt if echo else ""
        self._offset, self._characters = len(prompt), 0

    def _part(
        self, generation: Generation, tokens: Sequence[TokenLogprob], is_due: bool
    ) -> dict[str, Any] | None:
        text, self._characters = generation.text[self._characters :], len(generation.text)
        if not (text or is_due):
            return None
        if not self._started:
            text, tokens = self._echoed + text, [*generation.prompt_logprobs, *tokens]
            # Counted back from the prompt's end, since a BOS in front is not in its text.
            self._offset -= sum(len(token.text or "") for token in generation.prompt_logprobs)
        if not self._request.logprobs:
            return {"text": text, "logprobs": None}
        offsets = []
        for token in tokens:
            offsets.append(max(self._offset, 0))
            self._offset += len(token.text or "")
        logprobs: dict[str, list[Any]] = {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else _top_by_text(token) for token in tokens],
            "text_offset": offsets,
        }
        if self._request.sampling.is_constrained:
            logprobs["forced"] = [token.forced for token in tokens]
        return {"text": text, "logprobs": logprobs}


def _top_by_text(token: TokenLogprob) -> dict[str | None, float | None]:
    """The likeliest tokens and the chosen one. Of two with the same text, the likelier stands."""
    top: dict[str | None, float | None] = {}
    for other in (*token.alternatives, token):
        top.setdefault(token.text if other.token == token.token else other.text, other.logprob)
    return top


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        request: GenerateRequest,
        reader: MessageReader,
        stream: bool,
        spelling: Sequence[bytes],
    ) -> None:
        super().__init__(index, request)
        self._reader, self._streams, self._spelling = reader, stream, spelling

    def _part(
        self, generation: Generation, tokens: Sequence[TokenLogprob], is_due: bool
    ) -> dict[str, Any] | None:
        news = self._reader.read(generation)
        if not (news.reasoning or news.content or news.calls or is_due):
            return None
        message: dict[str, Any] = {} if self._started else {"role": "assistant"}
        message["content"] = news.content or (None if news.calls else "")
        if not self._streams:
            message["refusal"] = None
        if news.reasoning:
            message["reasoning_content"] = news.reasoning
        if news.calls:
            message["tool_calls"] = list(map(self._call, news.calls))
        content = [
            self._entry(token) | {"top_logprobs": list(map(self._entry, token.alternatives))}
            for token in tokens
        ]
        has_called = generation.finish_reason == "stop" and self._reader.calls > 0
        return {
            "delta" if self._streams else "message": message,
            "logprobs": {"content": content, "refusal": None} if self._request.logprobs else None,
            "finish_reason": "tool_calls" if has_called else generation.finish_reason,
        }

    def _call(self, part: CallPart) -> dict[str, Any]:
        call: dict[str, Any] = {"function": {"arguments": part.arguments}}
        if part.name is not None:
            call = {"id": part.id, "type": "function", "function": {"name": part.name, **call["function"]}}
        return {"index": part.index, **call} if self._streams else call

    def _entry(self, token: TokenLogprob) -> dict[str, Any]:
        """Its text is the characters that it completes, and its bytes are its own."""
        assert token.token is not None
        data = self._spelling[token.token] if self._spelling else (token.text or "").encode()
        entry = {"token": token.text, "logprob": token.logprob, "bytes": list(data)}
        return entry | ({"forced": True} if token.forced else {})
