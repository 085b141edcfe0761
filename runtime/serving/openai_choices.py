"""A generation as OpenAI's `choices`. Each call of `next_part` gives what is new since the last."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from sglang_repro.protocol import GenerateRequest, Generation, TokenLogprob


class Choice(ABC):
    def __init__(self, index: int, request: GenerateRequest) -> None:
        self._index, self._request = index, request
        self._started = False
        self._characters = self._tokens = 0

    def new_logprobs(self, generation: Generation) -> int:
        """How many the next part lists, counting alternatives."""
        echoed = 0 if self._started else len(generation.prompt_logprobs)
        return (echoed + len(generation.output_logprobs) - self._tokens) * (1 + self._request.alternatives)

    def next_part(self, generation: Generation) -> dict[str, Any] | None:
        text, tokens = generation.text[self._characters :], generation.output_logprobs[self._tokens :]
        if self._started and not (text or tokens or generation.finish_reason):
            return None
        part = self._part(generation, text, tokens)
        self._started = True
        self._characters, self._tokens = len(generation.text), len(generation.output_logprobs)
        return {"index": self._index, **part, "finish_reason": generation.finish_reason}

    @abstractmethod
    def _part(self, generation: Generation, text: str, tokens: Sequence[TokenLogprob]) -> dict[str, Any]: ...


class CompletionChoice(Choice):
    def __init__(self, index: int, request: GenerateRequest, prompt: str, echo: bool) -> None:
        super().__init__(index, request)
        self._echoed = prompt if echo else ""
        self._offset = len(prompt)

    def _part(self, generation: Generation, text: str, tokens: Sequence[TokenLogprob]) -> dict[str, Any]:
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
    def __init__(self, index: int, request: GenerateRequest, stream: bool, spelling: Sequence[bytes]) -> None:
        super().__init__(index, request)
        self._spelling = spelling
        self._key = "delta" if stream else "message"

    def _part(self, generation: Generation, text: str, tokens: Sequence[TokenLogprob]) -> dict[str, Any]:
        message = {"content": text} if self._started else {"role": "assistant", "content": text}
        content = [
            self._entry(token) | {"top_logprobs": list(map(self._entry, token.alternatives))}
            for token in tokens
        ]
        return {self._key: message, "logprobs": {"content": content} if self._request.logprobs else None}

    def _entry(self, token: TokenLogprob) -> dict[str, Any]:
        """Its text is the characters that it completes, and its bytes are its own."""
        assert token.token is not None
        data = self._spelling[token.token] if self._spelling else (token.text or "").encode()
        entry = {"token": token.text, "logprob": token.logprob, "bytes": list(data)}
        return entry | ({"forced": True} if token.forced else {})
