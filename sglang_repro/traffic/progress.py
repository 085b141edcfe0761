"""Progress through a long log, on standard error: a bar on a terminal, and else a line now and then."""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

QUIET_FOR, LINE_EVERY = 1000, 10_000


def with_progress(requests: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    yield from islice(rest := iter(requests), QUIET_FOR)
    if sys.stderr.isatty():
        left = total and max(0, total - QUIET_FOR)
        yield from track(rest, label, left, console=Console(stderr=True), transient=True, update_period=0.5)
        return
    for number, request in enumerate(rest, QUIET_FOR + 1):
        if number % LINE_EVERY == 0:
            of = f" of {total:,}" if total else ""
            print(f"{label}: {number:,}{of} requests", file=sys.stderr)
        yield request
