"""Progress through a long log, on standard error."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

EVERY = 10_000
CLEAR_LINE = "\r\x1b[K"


def with_progress(requests: Iterable[T], label: str) -> Iterator[T]:
    is_terminal, number = sys.stderr.isatty(), 0
    for number, request in enumerate(requests, 1):
        if number % EVERY == 0:
            text = f"{label}: {number:,} requests"
            print(CLEAR_LINE + text if is_terminal else text + "\n", end="", file=sys.stderr, flush=True)
        yield request
    if is_terminal and number >= EVERY:
        print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
