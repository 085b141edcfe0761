"""A looped workload would find its last pass in the cache, so each pass gets a prefix of its own."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import wraps
from string import ascii_lowercase, digits
from typing import Any, TypeVar

from sglang_repro.harness.load.wrapper import SystemWrapper
from sglang_repro.protocol import (
    GenerateRequest,
    Generation,
    Message,
    OnProgress,
    ScoreRequest,
    Scores,
    Splice,
    System,
    Usage,
    resolve,
)

Request = TypeVar("Request", GenerateRequest, ScoreRequest)
PAST_ANY_VOCABULARY = 2**20


def _prefix_of(pass_number: int) -> str:
    """Tokenizers part letters from digits, so each character is one token, as in `b0c1` and a newline."""
    rest, place = divmod(pass_number, len(ascii_lowercase) * len(digits))
    digit, letter = divmod(place, len(ascii_lowercase))
    return ascii_lowercase[letter] + digits[digit] + (_prefix_of(rest) if rest else "\n")


class CacheBuster(SystemWrapper):
    """Puts a pass's prefix before each prompt. It is text, since a server may ignore a salt.

    All prompts of the pass share it, so the hits on it are taken out of each reply's counts.
    """

    def __init__(self, wrapped: System, pass_number: int) -> None:
        super().__init__(wrapped)
        self._pass_number, self._prefix = pass_number, _prefix_of(pass_number)

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        if isinstance(request.prompt, str):
            request = replace(request, prompt=self._prefix + request.prompt)
        else:  # Its bytes are ids that any vocabulary has.
            request = replace(request, prompt=(*self._prefix.encode(), *request.prompt))
        return self._without_prefix(self.wrapped.submit_generate(self._shifted(request), on_progress))

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        prefixed = self._shifted(replace(request, context=self._prefix + request.context))
        return self._without_prefix(self.wrapped.submit_score(prefixed))

    @property
    def submit_hint(self) -> Callable[..., Future[Any]]:
        """With the system's own signature, from which a program learns what a hint may say."""
        submit = self.wrapped.submit_hint
        return wraps(submit)(lambda prefix, *rest, **named: submit(self._prefix + prefix, *rest, **named))

    def _shifted(self, request: Request) -> Request:
        first: list[Message] = [
            {**one, "content": self._prefix + one["content"]} for one in request.messages[:1]
        ]
        by = len(self._prefix)
        splices = tuple(Splice(one.forked_at + by, one.start + by, one.end + by) for one in request.splices)
        return replace(request, messages=(*first, *request.messages[1:]), splices=splices)

    def _without_prefix(self, call: Future[Any]) -> Future[Any]:
        def finish(_: object) -> None:
            if call.cancelled():
                corrected.cancel()
            else:
                resolve(corrected, call.exception() or self._reply(call.result()))

        corrected = Future[Any]()
        corrected.add_done_callback(lambda _: call.cancel())
        call.add_done_callback(finish)
        return corrected

    def _reply(self, reply: Generation | Scores) -> Generation | Scores:
        length = len(self._prefix)
        if isinstance(reply, Generation):
            return replace(
                reply, usage=_without_hits(reply.usage, length), prompt_ids=self._ids(reply.prompt_ids)
            )
        options = tuple(
            replace(one, context_tokens=one.context_tokens and max(1, one.context_tokens - length))
            for one in reply.options
        )
        usage = _without_hits(reply.usage, length * max(1, len(options)))
        return replace(reply, options=options, usage=usage, context_ids=self._ids(reply.context_ids))

    def _ids(self, ids: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """A prompt's ids without the prefix, for the optimal hit rate. The first id differs by pass."""
        if not ids:
            return ids
        first, *rest = ids[len(self._prefix) :] or ids[-1:]
        return first + self._pass_number * PAST_ANY_VOCABULARY, *rest


def _without_hits(usage: Usage, prefix_tokens: int) -> Usage:
    if not usage.cached_tokens or not usage.prompt_tokens:
        return usage
    hits = min(usage.cached_tokens, prefix_tokens)
    return replace(usage, prompt_tokens=usage.prompt_tokens - hits, cached_tokens=usage.cached_tokens - hits)
