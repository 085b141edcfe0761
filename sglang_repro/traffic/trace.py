"""Streams a log's requests, each with its conversation, and picks those that were asked for."""

import codecs
import gzip
import io
import random
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path

from sglang_repro.traffic.json_values import iter_json_values
from sglang_repro.traffic.requests import Request, check_fields, requests_in

PIECE = 2**18
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Trace:
    path: Path
    fields: Mapping[str, str] = field(default_factory=dict)
    since: float | None = None
    until: float | None = None
    """Both in seconds after the log's first request."""
    sample: float = 1
    """The share of whole conversations to keep."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_fields(self.fields)
        if not isinstance(self.sample, Real) or not 0 < self.sample <= 1:
            raise ValueError(f"sample must be above 0 and at most 1, not {self.sample}")
        for name in ("since", "until"):
            if not isinstance(getattr(self, name), Real | None):
                raise ValueError(f"{name} must be a number of seconds, not {getattr(self, name)!r}")

    def __iter__(self) -> Iterator[Request]:
        """Conversations are numbered in the order that they start, and times count from the first request."""
        origin, kept = None, 0
        for request in _in_conversations(self._requests()):
            origin = request.time if origin is None else origin
            if request.time is not None and origin is not None:
                request = replace(request, time=request.time - origin)
            if self._is_in_window(request) and (
                self.sample == 1
                or random.Random(f"{self.seed} {request.conversation}").random() < self.sample
            ):
                kept += 1
                yield request
        if not kept:
            is_narrowed = (self.since, self.until, self.sample) != (None, None, 1)
            raise ValueError(f"{self.path} has no requests" + " in that window or sample" * is_narrowed)

    def problem(self, line: int, cause: object) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {cause}")

    def _is_in_window(self, request: Request) -> bool:
        if (self.since, self.until) == (None, None):
            return True
        if request.time is None:
            raise self.problem(request.line, "a time window needs each request's time")
        return (self.since is None or self.since <= request.time) and (
            self.until is None or request.time < self.until
        )

    def _requests(self) -> Iterator[Request]:
        for number, (line, record) in enumerate(iter_json_values(self._pieces(), self.path)):
            try:
                yield from requests_in(record, number, line, self.fields)
            except (ValueError, RecursionError) as error:
                raise self.problem(line, error) from None

    def _pieces(self) -> Iterator[str]:
        line = 1
        try:
            with self.path.expanduser().open("rb") as file:
                raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
                is_wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                text = io.TextIOWrapper(raw, "utf-16" if is_wide else "utf-8", errors="surrogateescape")
                while piece := text.read(PIECE):
                    if not piece.isascii() and (bad := _UNDECODED.search(piece)):
                        line += piece.count("\n", 0, bad.start())
                        raise self.problem(line, "this is not UTF-8; save the file as UTF-8")
                    yield piece
                    line += piece.count("\n")
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise ValueError(
                f"cannot read {self.path}: {getattr(error, 'strerror', None) or error}"
            ) from error


def _in_conversations(requests: Iterator[Request]) -> Iterator[Request]:
    """Without an id, a chat request continues the one whose messages it repeats before the last reply.
    System prompts are not compared, since they are where a time or an id tends to be.
    """
    numbers: dict[object, int] = {}
    count = 0
    for request in requests:
        said = [(turn["role"], turn["content"]) for turn in request.messages if turn["role"] != "system"]
        replies = [at for at, (role, _) in enumerate(said) if role == "assistant"]
        number = numbers.get(request.conversation)
        if request.conversation is None and replies:
            number = numbers.pop(hash(tuple(said[: replies[-1]])), None)
        if number is None:
            number, count = count, count + 1
        if request.conversation is not None or said:
            numbers[request.conversation or hash(tuple(said))] = number
        yield replace(request, conversation=str(number))
