"""Paged attention in Triton: tiles leave partial results, and a row merges its own by log-sum-exp."""

import triton
import triton.language as tl

# Finite, so that a query which has seen no key yet gives 0 and not NaN.
NO_PEAK = tl.constexpr(-1e30)
# Scores are kept in powers of two, whose exponential is one instruction.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["pool_slots", "window"])
def attend_tiles(
    queries: tl.tensor,
    pool: tl.tensor,
    places: tl.tensor | None,
    positions: tl.tensor,
    table_address: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    part_bounds: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    attended: tl.tensor,
    sinks: tl.tensor | None,
    pool_slots: int,
    window: int,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The count of tiles and the slot table's address are read on the device, so that one captured launch
    serves any batch. A row with a single part needs no merging, and goes straight to `attended`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    slots = tl.load(table_address).to(tl.pointer_type(tl.int32))
    kv_head = tl.program_id(0)
    keys_at = pool + kv_head.to(tl.int64) * pool_slots * SIZE
    values_at = pool + (KV_HEADS + kv_head).to(tl.int64) * pool_slots * SIZE
    column = tl.arange(0, PADDED)[None, :]

    for number in range(tl.program_id(1), tl.load(tile_count), tl.num_programs(1)):
        tile = tiles + 6 * number  # The fields of `Tile`.
        query, query_end = tl.load(tile) + tl.arange(0, QUERIES), tl.load(tile + 1)
        is_real = query < query_end
        query = tl.minimum(query, query_end - 1)
        row, head = query // GROUP, kv_head * GROUP + query % GROUP
        position = tl.load(positions + row)
        q_at = row.to(tl.int64) * ROW_STRIDE + head * SIZE
        q = tl.load(queries + q_at[:, None] + column, mask=column < SIZE, other=0.0)

        own_slots, earliest, latest = slots + tl.load(tile + 2), tl.min(position), tl.max(position)
        begin = tl.maximum(tl.load(tile + 3), earliest + 1 - window)
        end = tl.minimum(tl.load(tile + 4), latest + 1)
        peak = tl.full([QUERIES], NO_PEAK, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        out = tl.zeros([QUERIES, PADDED], tl.float32)
        if sinks is not None:  # It counts once, with the row's first keys.
            has_sink = tl.load(tile + 3 + tl.zeros_like(head)) == 0
            peak, total = tl.where(has_sink, tl.load(sinks + head) * LOG2_E, peak), has_sink.to(tl.float32)

        for first in range(begin, end, KEYS):
            key = first + tl.arange(0, KEYS)
            # Past the end, the last key is read again and masked below.
            slot = tl.load(own_slots + tl.minimum(key, end - 1))
            if places is not None:
                slot = tl.load(places + slot)
            at = slot.to(tl.int64)[:, None] * SIZE + column
            k = tl.load(keys_at + at, mask=column < SIZE, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if SOFT_CAP is None:
                scores *= SCALE * LOG2_E
            else:  # tanh(x) = 2 sigmoid(2x) - 1
                scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
            if (first + KEYS > tl.minimum(end, earliest + 1)) | (latest - first >= window):
                distance = position[:, None] - key[None, :]
                is_seen = (key[None, :] < end) & (distance >= 0) & (distance < window)
                scores = tl.where(is_seen, scores, -float("inf"))

            highest = tl.maximum(peak, tl.max(scores, axis=1))
            shrink, weights = tl.exp2(peak - highest), tl.exp2(scores - highest[:, None])
            v = tl.load(values_at + at, mask=column < SIZE, other=0.0)
            out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
            peak, total = highest, total * shrink + tl.sum(weights, axis=1)

        total = tl.maximum(total, 1.0)  # Only one that saw no key has less.
        out *= (1 / total)[:, None]
        is_whole = tl.load(part_bounds + row + 1) - tl.load(part_bounds + row) == 1
        to = (row.to(tl.int64) * HEADS + head)[:, None] * SIZE + column
        tl.store(attended + to, out, mask=(is_real & is_whole)[:, None] & (column < SIZE))
        part, is_part = (tl.load(tile + 5) + row).to(tl.int64) * HEADS + head, is_real & ~is_whole
        tl.store(parts + part[:, None] * PADDED + column, out, mask=is_part[:, None])
        tl.store(part_weights + part, peak + tl.log2(total), mask=is_part)


@triton.jit
def merge_parts(
    parts: tl.tensor,
    part_weights: tl.tensor,
    part_numbers: tl.tensor,
    part_bounds: tl.tensor,
    attended: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PART_BLOCK: tl.constexpr,
) -> None:
    """A row without parts, such as a graph's padding, comes out as zeros."""
    row = tl.program_id(0)
    begin, end = tl.load(part_bounds + row), tl.load(part_bounds + row + 1)
    if end - begin == 1:
        return
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    peak = tl.full([HEAD_BLOCK, 1], NO_PEAK, tl.float32)
    total = tl.zeros([HEAD_BLOCK, 1], tl.float32)
    out = tl.zeros([HEAD_BLOCK, PADDED], tl.float32)
    for first in range(begin, end, PART_BLOCK):
        index = first + tl.arange(0, PART_BLOCK)[:, None, None]
        exists = (index < end) & (head[None] < HEADS)
        part = tl.load(part_numbers + index, mask=index < end, other=0).to(tl.int64) * HEADS + head[None]
        log_weights = tl.load(part_weights + part, mask=exists, other=-float("inf"))
        values = tl.load(parts + part * PADDED + column[None], mask=exists, other=0.0)
        highest = tl.maximum(peak, tl.max(log_weights, axis=0))
        shrink, weights = tl.exp2(peak - highest), tl.exp2(log_weights - highest[None])
        out = out * shrink + tl.sum(weights * values, axis=0)
        peak, total = highest, total * shrink + tl.sum(weights, axis=0)
    at = (row.to(tl.int64) * HEADS + head) * SIZE + column
    tl.store(attended + at, out / tl.maximum(total, 1.0), mask=(head < HEADS) & (column < SIZE))
