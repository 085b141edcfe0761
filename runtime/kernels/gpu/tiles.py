"""Cuts a batch's attention into tiles, each a block of queries over one run of keys.

A tile leaves a partial result for each of its queries, and a row is the merge of its parts. Extending,
decoding, a long context split over the GPU, and a shared prefix are then all the same thing.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_repro.runtime.kernels.batch import Batch, Indices
from sglang_repro.runtime.kernels.operands import Heads


class TileKind(NamedTuple):
    queries: int
    """A query is one row's one head, among the heads that share a KV head."""
    programs: int
    """Keys are split until about this many programs have work."""
    warps: int
    stages: int
    """Of its pipeline of loads, where shared memory allows."""


# Tuned on an H100.
NARROW, WIDE = TileKind(16, 256, 4, 2), TileKind(64, 256, 4, 5)
# Writing a query's part and merging it takes as long as a tile spends on this many keys.
KEYS_PER_PART = 5
SHORTEST_RUN = 128
PARTS_PER_ROW, SPARE_PARTS = 12, 128

Integers = NDArray[np.signedinteger[Any]]


class Tile(NamedTuple):
    query_begin: int
    query_end: int
    slots_at: int
    key_begin: int
    key_end: int
    part_of_row_0: int
    """Row r leaves its result in the part with this number plus r."""


class Tiling(NamedTuple):
    narrow: Indices
    wide: Indices
    parts: Indices
    """The parts' numbers, sorted by their rows."""
    part_bounds: Indices
    """Row r merges `parts[part_bounds[r] : part_bounds[r + 1]]`."""


def most_parts(rows: int) -> int:
    """What a CUDA graph of this many rows has room for."""
    return rows * PARTS_PER_ROW + SPARE_PARTS


def cut_into_tiles(batch: Batch, heads: Heads) -> Tiling:
    """Never into more than `most_parts`, so a CUDA graph of that many rows holds any batch."""
    group, room = heads.query // heads.kv, most_parts(len(batch.tokens))
    segments = _cheaper_segments(batch, group, room)
    row_begin, row_end, _, key_begin, key_end = segments.T
    rows, keys = row_end - row_begin, (key_end - key_begin).astype(np.int64)
    is_narrow = rows * group <= NARROW.queries
    work = _cdiv(rows * group, WIDE.queries) * keys * heads.kv
    run = np.where(is_narrow, work @ is_narrow // NARROW.programs, work @ ~is_narrow // WIDE.programs)
    run = np.maximum(_cdiv(run, SHORTEST_RUN), 1) * SHORTEST_RUN
    while (runs := _cdiv(keys, run)) @ rows > room:
        run *= 2

    segment, number = _repeated(runs)  # From here on, an entry is one run of a segment's keys.
    row_begin, row_end, slots_at, key_begin, key_end = segments[segment].T
    rows, key_begin = row_end - row_begin, key_begin + number * run[segment]
    key_end, part_of_row_0 = np.minimum(key_begin + run[segment], key_end), rows.cumsum() - row_end
    entry, number = _repeated(rows)
    row_of_part = row_begin[entry] + number
    bounds = np.append(0, np.bincount(row_of_part, minlength=len(batch.tokens)).cumsum())

    whole = [row_begin * group, row_end * group, slots_at, key_begin, key_end, part_of_row_0]
    entry, number = _repeated(_cdiv(rows * group, WIDE.queries))
    tiles, is_narrow = np.array(whole, np.int32).T[entry], is_narrow[segment][entry]
    tiles[:, 0] += number * WIDE.queries
    tiles[:, 1] = np.minimum(tiles[:, 0] + WIDE.queries, tiles[:, 1])
    parts = row_of_part.argsort(kind="stable")
    wide = tiles[~is_narrow][::-1]  # A chunk's last rows see the most keys, so they start first.
    return Tiling(tiles[is_narrow], wide, parts.astype(np.int32), bounds.astype(np.int32))


def _cheaper_segments(batch: Batch, group: int, room: int) -> Indices:
    """Chunks that fill tiles by themselves gain nothing from sharing one, and would pay for the merge."""

    def cost(segments: Indices) -> float:
        rows, keys = segments[:, 1] - segments[:, 0], (segments[:, 4] - segments[:, 3]).astype(np.int64)
        parts = int(rows.sum())
        merged = parts * group * KEYS_PER_PART if parts > len(batch.tokens) else 0
        return np.inf if parts > room else int(_cdiv(rows * group, WIDE.queries) @ keys) + merged

    return min(batch.segments, batch.wholes, key=cost) if batch.tree else batch.wholes


def _cdiv(numbers: Integers, divisor: int | Integers) -> Integers:
    return -(-numbers // divisor)


def _repeated(counts: Integers) -> tuple[Integers, Integers]:
    """Each index as often as its count says, and which of its copies that is."""
    index = np.arange(len(counts)).repeat(counts)
    return index, np.arange(len(index)) - (counts.cumsum() - counts)[index]
