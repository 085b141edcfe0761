"""Lays a batch out in the two levels of FlashInfer's cascade: shared prefixes, then each chunk's own keys."""

from typing import NamedTuple

import numpy as np

from sglang_repro.runtime.kernels.batch import MIN_SHARED_KEYS, Batch, Indices, Segment


class Level(NamedTuple):
    """Its requests cover every row, in order. A page is one token."""

    row_bounds: Indices
    slot_bounds: Indices
    slots: Indices
    last_page_lengths: Indices


def cascade_levels(batch: Batch, *, share_prefixes: bool) -> list[Level]:
    """Only the last level is causal, so a prefix is shared only up to the first of its rows' positions."""
    spans = sorted(batch.spans)
    shared: list[Segment] = []
    own: list[Segment] = []
    trunks = _best_trunks(batch) if share_prefixes else {}
    for span in spans:
        if not shared or span.row_begin >= shared[-1].row_end:
            shared.append(trunks.get(span.row_begin, span._replace(key_end=0)))
        own.append(span._replace(key_begin=shared[-1].key_end))
    return [_level(batch, segments) for segments in ([shared, own] if trunks else [own])]


def _best_trunks(batch: Batch) -> dict[int, Segment]:
    """Tree nodes with no row in common, by their first row. Those that save most reads are taken first."""
    chunk_rows = {(span.row_begin, span.row_end) for span in batch.spans}
    nodes = [
        node._replace(
            key_begin=0, key_end=min(node.key_end, int(batch.positions[node.row_begin : node.row_end].min()))
        )
        for node in batch.segments
        if (node.row_begin, node.row_end) not in chunk_rows
    ]
    is_taken, trunks = np.zeros(len(batch.tokens), bool), {}
    for node in sorted(nodes, key=lambda node: (node.row_begin - node.row_end) * node.key_end):
        if node.key_end >= MIN_SHARED_KEYS and not is_taken[node.row_begin : node.row_end].any():
            is_taken[node.row_begin : node.row_end], trunks[node.row_begin] = True, node
    return trunks


def _level(batch: Batch, segments: list[Segment]) -> Level:
    runs = [batch.slots[one.slots_at + one.key_begin : one.slots_at + one.key_end] for one in segments]
    lengths = np.array([len(run) for run in runs], np.int32)
    return Level(
        np.array([0, *(one.row_end for one in segments)], np.int32),
        np.cumsum([0, *lengths], dtype=np.int32),
        np.concatenate(runs),
        np.minimum(lengths, 1),
    )
