"""Records the parts of each step, for the roofline and the profile."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

from sglang_repro.protocol import Clock, Span
from sglang_repro.runtime.scheduling.schedule_batch import Chunk

Demand = Callable[[Sequence[Chunk]], tuple[int, int]]
"""Gives the operations and bytes that a forward pass needs."""
Stats = Callable[[], Mapping[str, int]]


class Recorder:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._spans: list[Span] | None = None

    def start(self, demand: Demand, stats: Stats | None = None) -> None:
        """With the engine's `stats`, each forward pass gets counters."""
        self._spans, self._demand, self._stats = [], demand, stats
        self._before = stats() if stats else {}

    def stop(self) -> list[Span]:
        spans, self._spans, self._stats = self._spans, None, None
        return spans or []

    @contextmanager
    def span(self, name: Literal["plan", "model", "absorb"], chunks: Sequence[Chunk] = ()) -> Iterator[None]:
        if (spans := self._spans) is None:
            yield
            return
        unseen = {image for chunk in chunks for image in chunk.images if not image.is_encoded}
        started_at = self._clock.now()
        yield
        finished_at, tokens = self._clock.now(), sum(len(chunk.tokens) for chunk in chunks)
        operations, size = self._demand(chunks) if chunks else (0, 0)
        operations += sum(image.operations for image in unseen if image.is_encoded)
        counters = self._counters(self._stats(), tokens) if chunks and self._stats else None
        spans.append(Span(name, started_at, finished_at, tokens, len(chunks), operations, size, 0, counters))

    def _counters(self, now: Mapping[str, int], tokens: int) -> dict[str, int]:
        before, self._before = self._before, now
        moved = {name: now[name] - before[name] for name in ("evicted_tokens", "prefill_tokens")}
        return {
            "waiting": now["waiting"],
            "running": now["running"],
            "free_tokens": now["free_tokens"] + now["evictable_tokens"],
            **moved,
            "decode_tokens": tokens - moved["prefill_tokens"],
        }
