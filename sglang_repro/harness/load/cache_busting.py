"""A looped workload would find all of its last lap in the cache. So each lap's prompts start differently."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import wraps
from string import ascii_lowercase, digits
from typing import Any, TypeVar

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


def mark_of(lap: int) -> str:
    """Tokenizers part letters from digits, so each character is one token, as in `b0c1` and a newline."""
    rest, place = divmod(lap, len(ascii_lowercase) * len(digits))
    digit, letter = divmod(place, len(ascii_lowercase))
    return ascii_lowercase[letter] + digits[digit] + (mark_of(rest) if rest else "\n")


class Marked:
    """Stands before a system. The mark is text, since a server may ignore a `cache_salt`.

    All of a lap's prompts share it, so the hits on it are taken out of each reply's counts.
    """

    def __init__(self, backend: System, lap: int) -> None:
        self._backend, self._lap, self._mark = backend, lap, mark_of(lap)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        if isinstance(request.prompt, str):
            request = replace(request, prompt=self._mark + request.prompt)
        else:  # Its bytes are ids that any vocabulary has.
            request = replace(request, prompt=(*self._mark.encode(), *request.prompt))
        return self._unmarked(self._backend.submit_generate(self._shifted(request), on_progress))

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        marked = self._shifted(replace(request, context=self._mark + request.context))
        return self._unmarked(self._backend.submit_score(marked))

    @property
    def submit_hint(self) -> Callable[..., Future[Any]]:
        """With the system's own signature, from which a program learns what a hint may say."""
        submit = self._backend.submit_hint
        return wraps(submit)(lambda prefix, *rest, **named: submit(self._mark + prefix, *rest, **named))

    def _shifted(self, request: Request) -> Request:
        first: list[Message] = [
            {**one, "content": self._mark + one["content"]} for one in request.messages[:1]
        ]
        by = len(self._mark)
        splices = tuple(Splice(one.forked_at + by, one.start + by, one.end + by) for one in request.splices)
        return replace(request, messages=(*first, *request.messages[1:]), splices=splices)

    def _unmarked(self, call: Future[Any]) -> Future[Any]:
        def finish(_: object) -> None:
            if call.cancelled():
                unmarked.cancel()
            else:
                resolve(unmarked, call.exception() or self._reply(call.result()))

        unmarked = Future[Any]()
        unmarked.add_done_callback(lambda _: call.cancel())
        call.add_done_callback(finish)
        return unmarked

    def _reply(self, reply: Generation | Scores) -> Generation | Scores:
        length = len(self._mark)
        if isinstance(reply, Generation):
            return replace(reply, usage=_without(reply.usage, length), prompt_ids=self._ids(reply.prompt_ids))
        options = tuple(
            replace(one, context_tokens=one.context_tokens and max(1, one.context_tokens - length))
            for one in reply.options
        )
        usage = _without(reply.usage, length * max(1, len(options)))
        return replace(reply, options=options, usage=usage, context_ids=self._ids(reply.context_ids))

    def _ids(self, ids: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """For the optimal hit rate. In place of the mark, the first token keeps the laps apart."""
        if not ids:
            return ids
        first, *rest = ids[len(self._mark) :] or ids[-1:]
        return first + self._lap * PAST_ANY_VOCABULARY, *rest


def _without(usage: Usage, mark_tokens: int) -> Usage:
    if not usage.cached_tokens or not usage.prompt_tokens:
        return usage
    hits = min(usage.cached_tokens, mark_tokens)
    return replace(usage, prompt_tokens=usage.prompt_tokens - hits, cached_tokens=usage.cached_tokens - hits)
