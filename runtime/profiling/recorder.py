"""Records the parts of each step, for the roofline and the profile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from sglang_repro.protocol import Clock, Span
from sglang_repro.runtime.scheduling.schedule_batch import Chunk


class Recorder:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._spans: list[Span] | None = None

    def start(self, demand: Callable[[Sequence[Chunk]], tuple[int, int]]) -> None:
        """`demand` gives the operations and bytes that a forward pass needs."""
        self._spans, self._demand = [], demand

    def stop(self) -> list[Span]:
        spans, self._spans = self._spans, None
        return spans or []

    @contextmanager
    def span(self, name: Literal["plan", "model", "absorb"], chunks: Sequence[Chunk] = ()) -> Iterator[None]:
        spans, started_at = self._spans, self._clock.now()
        yield
        if spans is not None:
            finished_at, tokens = self._clock.now(), sum(len(chunk.tokens) for chunk in chunks)
            demand = self._demand(chunks) if chunks else ()
            spans.append(Span(name, started_at, finished_at, tokens, len(chunks), *demand))
