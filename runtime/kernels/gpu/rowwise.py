"""The Triton kernels around attention and the matrix products. They compute in float32."""

import triton
import triton.language as tl


@triton.jit
def normalise(
    x: tl.tensor, gain: tl.tensor, y: tl.tensor, epsilon: float, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """RMS normalisation, and the cast that the next product needs."""
    column = tl.arange(0, PADDED)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(x + at, mask=column < WIDTH, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)
    tl.store(y + at, row * scale * tl.load(gain + column, mask=column < WIDTH), mask=column < WIDTH)


@triton.jit
def activate(gate_up: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + 2 * row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(y + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=column < WIDTH)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    pool: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    write_slots: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    epsilon: float,
    pool_slots: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HAS_NORMS: tl.constexpr,
) -> None:
    """Head norms and RoPE. Queries are written back in place; keys and values go to their slots."""
    HALF: tl.constexpr = SIZE // 2
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, PADDED // 2)[None, :]
    in_half, is_query = column < HALF, head < HEADS
    exists = (head < HEADS + 2 * KV_HEADS) & in_half
    at = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + column
    low = tl.load(at, mask=exists, other=0.0).to(tl.float32)
    high = tl.load(at + HALF, mask=exists, other=0.0).to(tl.float32)

    a, b = low, high
    if HAS_NORMS:
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1)[:, None] / SIZE + epsilon)
        q_at, k_at = query_gain + column, key_gain + column
        a *= scale * tl.where(is_query, tl.load(q_at, mask=in_half), tl.load(k_at, mask=in_half))
        b *= scale * tl.where(
            is_query, tl.load(q_at + HALF, mask=in_half), tl.load(k_at + HALF, mask=in_half)
        )
    c, s = tl.load(cos + row * HALF + column, mask=in_half), tl.load(sin + row * HALF + column, mask=in_half)
    is_value = head >= HEADS + KV_HEADS
    low, high = tl.where(is_value, low, a * c - b * s), tl.where(is_value, high, b * c + a * s)

    tl.store(at, low, mask=exists & is_query)
    tl.store(at + HALF, high, mask=exists & is_query)
    # A block, since the interpreter mistypes a comparison of scalars that is broadcast into a mask.
    slot = tl.load(write_slots + row + tl.zeros_like(head))
    to = pool + ((head - HEADS).to(tl.int64) * pool_slots + slot) * SIZE + column
    is_new = exists & (head >= HEADS) & (slot >= 0)
    tl.store(to, low, mask=is_new)
    tl.store(to + HALF, high, mask=is_new)


@triton.jit
def mask_tokens(
    logits: tl.tensor, allowed: tl.tensor, vocabulary: int, row_bytes: int, BLOCK: tl.constexpr
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(allowed + row * row_bytes + token // 8, mask=token < vocabulary, other=0).to(tl.int32)
    is_barred = (token < vocabulary) & (((byte >> (token % 8)) & 1) == 0)
    tl.store(logits + row * vocabulary + token, -float("inf"), mask=is_barred)


@triton.jit
def expert_product(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    choices: tl.tensor,
    bounds: tl.tensor,
    expert: int,
    PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """y[c] = weight @ x[c // PER_ROW] for each choice c of this expert. The host never learns how many."""
    output = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    end = tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert) + tl.program_id(1) * ROWS, end, tl.num_programs(1) * ROWS):
        place = first + tl.arange(0, ROWS)[:, None]
        choice = tl.load(choices + place, mask=place < end, other=0)
        sums = tl.zeros([ROWS, BLOCK], tl.float32)
        for start in range(0, INPUTS, BLOCK):
            k = start + tl.arange(0, BLOCK)
            rows = tl.load(x + choice // PER_ROW * INPUTS + k[None, :], mask=k[None, :] < INPUTS, other=0.0)
            exists = (k[:, None] < INPUTS) & (output < OUTPUTS)
            columns = tl.load(weight + output.to(tl.int64) * INPUTS + k[:, None], mask=exists, other=0.0)
            sums = tl.dot(rows, columns, sums, input_precision="ieee")
        tl.store(y + choice * OUTPUTS + output, sums, mask=(place < end) & (output < OUTPUTS))
