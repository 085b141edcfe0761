"""Parses a streamed reply into its server-sent events, and times its tokens."""

import codecs
import io
import json
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sglang_repro.protocol import BackendError, Delivery, Generation

LONGEST_EVENT = 2**26


def parse_reply(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(reply := json.loads(text), dict):
            if reply.get("error"):
                raise BackendError(f"the server failed: {str(reply['error'])[:1000]}")
            return reply
    raise BackendError(f"the server's reply is not a JSON object: {text[:200]!r}")


class EventParser:
    """An event is given once its JSON is whole, since some servers leave out the blank line after it."""

    def __init__(self) -> None:
        self._decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder("utf-8-sig")("replace"), True
        )
        self._line = self._data = ""
        self._plain: str | None = ""
        """All the text, until it turns out to be a stream. Some servers ignore `stream`."""
        self.is_done = False

    def feed(self, received: bytes) -> Iterator[dict[str, Any]]:
        """Empty `received` means that the stream has ended."""
        text = self._decoder.decode(received, final=not received) + "\n\n" * (not received)
        *lines, self._line = (self._line + text).split("\n")
        for line in lines:
            if line.startswith("data:"):
                self._plain, self._data = None, f"{self._data}\n{line[5:]}".strip()
            elif self._plain is not None and not line.startswith(":"):
                self._plain += line
            if self._data == "[DONE]":
                self.is_done = True
                return
            if self._data and (event := self._event(is_over=not line)) is not None:
                self._data = ""
                yield event
        if len(self._line) + len(self._plain or self._data) > LONGEST_EVENT:
            raise BackendError(f"the server sent an event of over {LONGEST_EVENT} characters")
        self.is_done = not received
        if self.is_done and self._plain:
            yield parse_reply(self._plain)

    def _event(self, *, is_over: bool) -> dict[str, Any] | None:
        try:
            return parse_reply(self._data)
        except BackendError:
            if is_over:
                raise
            return None


class TokenTimer:
    """A chunk may hold any number of tokens, and chunks that are read together came together."""

    def __init__(self, sent_at: float) -> None:
        self._sent_at = sent_at
        self.first_at: float | None = None
        self._last_at = 0.0
        self._ended_at: float | None = None
        self._chunks = self._seen = self._at_first = 0
        self._is_counted = False
        self.times = array("d")

    def add(self, at: float, *, has_output: bool, count: int | None, is_end: bool) -> bool:
        """`count` is the server's own of the tokens so far. Returns whether the call has got further."""
        has_tokens = has_output or ((count or 0) > self._seen and not is_end)
        if has_tokens:
            self._chunks, self._seen, self._last_at = self._chunks + 1, count or self._seen + 1, at
            if at not in self.times[-1:]:
                self.times.append(at)
        if is_new_end := is_end and self._ended_at is None:
            self._ended_at = at
        if (has_tokens or is_end) and self.first_at in (None, at):
            self.first_at, self._last_at = at, at
            self._at_first = self._seen
            self._is_counted |= bool(count)
        return has_tokens or is_new_end

    def timed(self, reply: Generation, hidden: int = 0) -> Generation:
        """Adds the times to a reply. `hidden` counts tokens of thinking that the server did not send."""
        if not reply.finish_reason:
            return replace(reply, first_token_at=self.first_at)
        delivery = self._delivery(reply.usage.output_tokens, hidden)
        return replace(reply, first_token_at=self.first_at, delivery=delivery, token_times=self.times)

    def _delivery(self, total: int | None, hidden: int) -> Delivery | None:
        if self.first_at is None or total is None:
            return None
        sent, at_first = total if self._is_counted else total - hidden, max(self._at_first, 1)
        # Tokens without text, such as the end of text, were written by the time of the finish.
        last_at = self._ended_at if self._ended_at and sent > self._seen else self._last_at
        waited_s, seconds = self.first_at - self._sent_at, last_at - self.first_at
        return Delivery(sent, self._chunks, waited_s, max(0, sent - at_first), seconds, self._is_counted)
