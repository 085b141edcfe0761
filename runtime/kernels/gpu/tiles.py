"""Cuts a batch's attention into tiles, each a block of queries over one run of keys.

A tile leaves a partial result for each of its queries, and a row is the merge of its parts. Extending,
decoding, a long context split over the GPU, and a shared prefix are then all the same thing.
"""

from typing import NamedTuple

import numpy as np

from sglang_repro.runtime.kernels.batch import Batch, Indices
from sglang_repro.runtime.kernels.operands import Heads

# Queries in a tile. A query is one row's one head, among the heads that share a KV head.
NARROW, WIDE = 16, 64
# Keys are split until about this many programs have work, but into runs no shorter than this.
PROGRAMS, SHORTEST_RUN = 1024, 256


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


def cut_into_tiles(batch: Batch, heads: Heads) -> Tiling:
    group = heads.query // heads.kv
    work = sum(
        -(-(s.row_end - s.row_begin) * group // WIDE) * (s.key_end - s.key_begin) for s in batch.segments
    )
    run = max(SHORTEST_RUN, work * heads.kv // PROGRAMS // SHORTEST_RUN * SHORTEST_RUN)

    tiles: dict[int, list[Tile]] = {NARROW: [], WIDE: []}
    row_of_part: list[int] = []
    for row_begin, row_end, slots_at, key_begin, key_end in batch.segments:
        first, stop = row_begin * group, row_end * group
        width = NARROW if stop - first <= NARROW else WIDE
        for key in range(key_begin, key_end, run):
            keys = (slots_at, key, min(key + run, key_end), len(row_of_part) - row_begin)
            tiles[width] += [Tile(at, min(at + width, stop), *keys) for at in range(first, stop, width)]
            row_of_part += range(row_begin, row_end)

    narrow, wide = (
        np.array(tiles[width], np.int32).reshape(-1, len(Tile._fields)) for width in (NARROW, WIDE)
    )
    bounds = np.cumsum([0, *np.bincount(row_of_part, minlength=len(batch.tokens))], dtype=np.int32)
    return Tiling(narrow, wide, np.argsort(row_of_part, kind="stable").astype(np.int32), bounds)
