"""Lays a step's chunks out as rows, and finds the prefixes that they can attend to together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_repro.runtime.scheduling.schedule_batch import Chunk

Indices = NDArray[np.int32]

NO_WRITE = -1

# Starting a segment costs a query about as much as attending to this many keys.
MIN_SHARED_KEYS = 16


class Segment(NamedTuple):
    """Rows that attend to the keys at positions `key_begin` up to `key_end`, as far as causality allows.

    The key at position p lies in the slot `Batch.slots[slots_at + p]`.
    """

    row_begin: int
    row_end: int
    slots_at: int
    key_begin: int
    key_end: int


@dataclass(frozen=True)
class Batch:
    tokens: NDArray[np.int64]
    """Negative where an image's embedding goes."""
    positions: Indices
    write_slots: Indices
    """Where each row's key and value go; `NO_WRITE` if the pool has them."""
    slots: Indices
    spans: list[Segment]
    """A segment for each chunk, in the order given, that covers its whole context."""
    segments: list[Segment]
    """The same attention, with the shared prefixes split off."""


def build_batch(chunks: Sequence[Chunk], *, share_prefixes: bool) -> Batch:
    # Sorted by their slots, the chunks under any tree node are neighbours, and so are their rows.
    order = sorted(range(len(chunks)), key=lambda index: chunks[index].slots.tobytes())
    ordered = [chunks[index] for index in order]

    spans: list[Segment] = []
    row = slots_at = 0
    for chunk in ordered:
        spans.append(Segment(row, row + len(chunk.tokens), slots_at, 0, chunk.end))
        row += len(chunk.tokens)
        slots_at += chunk.end

    # One array from each plain list: a decoding step has a row a chunk, and NumPy's calls would dominate.
    rows = [(chunk, position) for chunk in ordered for position in range(chunk.start, chunk.end)]
    write_slots = [chunk.slots[at] if at >= chunk.write_from else NO_WRITE for chunk, at in rows]
    slots = np.frombuffer(bytearray().join(chunk.slots for chunk in ordered), dtype=np.int32)
    contexts = [slots[span.slots_at :][: span.key_end] for span in spans]
    return Batch(
        tokens=np.array([token for chunk in ordered for token in chunk.tokens], dtype=np.int64),
        positions=np.array([position for _, position in rows], dtype=np.int32),
        write_slots=np.array(write_slots, dtype=np.int32),
        slots=slots,
        spans=[span for _, span in sorted(zip(order, spans, strict=True))],
        segments=_split_off_prefixes(spans, contexts) if share_prefixes else spans,
    )


def _split_off_prefixes(spans: list[Segment], contexts: list[Indices]) -> list[Segment]:
    """Walk the tree that the sorted contexts form. An edge too short to pay is left to its children."""
    shared_with_next = [_shared_length(a, b) for a, b in pairwise(contexts)]
    segments = []
    subtrees = [(0, len(spans), 0)]
    while subtrees:
        first, stop, covered = subtrees.pop()
        if stop - first == 1:
            if covered < spans[first].key_end:
                segments.append(spans[first]._replace(key_begin=covered))
            continue
        depth = min(shared_with_next[first : stop - 1])
        if depth - covered >= MIN_SHARED_KEYS:
            row_end = spans[stop - 1].row_end
            segments.append(spans[first]._replace(row_end=row_end, key_begin=covered, key_end=depth))
            covered = depth
        branches = [index + 1 for index in range(first, stop - 1) if shared_with_next[index] == depth]
        subtrees += [(a, b, covered) for a, b in pairwise([first, *branches, stop])]
    return segments


def _shared_length(a: Indices, b: Indices) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
