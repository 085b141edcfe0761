"""The Triton kernels around attention and the matrix products. They compute in float32."""

import triton
import triton.language as tl


@triton.jit
def normalise(
    x: tl.tensor,
    added: tl.tensor | None,
    sums: tl.tensor | None,
    gain: tl.tensor,
    y: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """RMS normalisation, with the residual sum before it and the cast that the next product needs."""
    column = tl.arange(0, PADDED)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(x + at, mask=column < WIDTH, other=0.0).to(tl.float32)
    if added is not None:
        row += tl.load(added + at, mask=column < WIDTH, other=0.0)
        tl.store(sums + at, row, mask=column < WIDTH)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)
    tl.store(y + at, row * scale * tl.load(gain + column, mask=column < WIDTH), mask=column < WIDTH)


@triton.jit
def activate(gate_up: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(y + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=column < WIDTH)


@triton.jit
def rotate(
    q: tl.tensor,
    k: tl.tensor,
    y: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    gain: float,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    """RoPE. A row of `y` gets the queries, and then the keys."""
    HALF: tl.constexpr = SIZE // 2
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, PADDED // 2)[None, :]
    exists = (head < HEADS + KV_HEADS) & (column < HALF)
    q_at, k_at = q + row * Q_STRIDE + head * SIZE, k + row * K_STRIDE + (head - HEADS) * SIZE
    at = tl.where(head < HEADS, q_at, k_at) + column
    a, b = tl.load(at, mask=exists).to(tl.float32), tl.load(at + HALF, mask=exists).to(tl.float32)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + column, mask=column < HALF)
    cos, sin = tl.cos(angle) * gain, tl.sin(angle) * gain
    to = y + (row * (HEADS + KV_HEADS) + head) * SIZE + column
    tl.store(to, a * cos - b * sin, mask=exists)
    tl.store(to + HALF, b * cos + a * sin, mask=exists)


@triton.jit(do_not_specialize=["pool_slots"])
def store_kv(
    k: tl.tensor,
    v: tl.tensor,
    pool: tl.tensor,
    places: tl.tensor | None,
    write_slots: tl.tensor,
    pool_slots: int,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    # A block, since the interpreter mistypes a comparison of scalars that is broadcast into a mask.
    slot = tl.load(write_slots + row + tl.zeros_like(head))
    is_new = (head < KV_HEADS) & (column < SIZE) & (slot >= 0)
    if places is not None:
        slot = tl.load(places + slot, mask=slot >= 0, other=0)
    key = tl.load(k + row * K_STRIDE + head * SIZE + column, mask=is_new)
    value = tl.load(v + row * V_STRIDE + head * SIZE + column, mask=is_new)
    tl.store(pool + (head * pool_slots + slot) * SIZE + column, key, mask=is_new)
    tl.store(pool + ((KV_HEADS + head) * pool_slots + slot) * SIZE + column, value, mask=is_new)


@triton.jit
def mask_tokens(
    logits: tl.tensor, allowed: tl.tensor, vocabulary: int, row_bytes: int, BLOCK: tl.constexpr
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(allowed + row * row_bytes + token // 8, mask=token < vocabulary, other=0).to(tl.int32)
    is_barred = (token < vocabulary) & (((byte >> (token % 8)) & 1) == 0)
    tl.store(logits + row * vocabulary + token, -float("inf"), mask=is_barred)


@triton.jit
def hash_numbers(
    keys: tl.tensor, y: tl.tensor, count: int, FIRST: tl.constexpr, SECOND: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, number = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = number.to(tl.uint32)
    for turn in tl.static_range(2):
        x ^= tl.load(keys + 2 * row + turn).to(tl.uint32, bitcast=True)
        x = (x ^ (x >> 16)) * FIRST
        x = (x ^ (x >> 16)) * SECOND
        x ^= x >> 16
    tl.store(y + row * count + number, x.to(tl.float32), mask=number < count)
