"""The recurrent layers' operations in Triton. A program takes one run of rows from a state to the next."""

import triton
import triton.language as tl


@triton.jit
def convolve(
    x: tl.tensor,
    taps: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    y: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A state holds the TAPS - 1 rows before its run. ROWS is at least that many."""
    run, rows = runs + 4 * tl.program_id(0), tl.arange(0, ROWS)[:, None]  # The fields of `StateRows`.
    begin, end, read = tl.load(run), tl.load(run + 1), tl.load(run + 2 + tl.zeros_like(rows))
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    past = states + (read.to(tl.int64) * (TAPS - 1) + TAPS - 1 - begin) * WIDTH
    for first in range(begin, end, ROWS):
        exists, sums = (first + rows < end) & (column < WIDTH), tl.zeros([ROWS, BLOCK], tl.float32)
        for tap in tl.static_range(TAPS):
            seen = _seen(x, past, first + rows + tap + 1 - TAPS, column, begin, exists, read >= 0, WIDTH)
            sums += seen * tl.load(taps + tap * WIDTH + column, mask=column < WIDTH, other=0.0)
        tl.store(y + (first + rows).to(tl.int64) * WIDTH + column, sums * tl.sigmoid(sums), mask=exists)

    is_kept = (rows < TAPS - 1) & (column < WIDTH)
    last = _seen(x, past, end + 1 - TAPS + rows, column, begin, is_kept, read >= 0, WIDTH)
    tl.debug_barrier()  # The state is mostly written where it was read.
    written = tl.load(run + 3).to(tl.int64) * (TAPS - 1) + rows
    tl.store(states + written * WIDTH + column, last, mask=is_kept)


@triton.jit
def _seen(
    x: tl.tensor,
    past: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    begin: tl.tensor,
    mask: tl.tensor,
    has_past: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    at = row.to(tl.int64) * WIDTH + column
    own = tl.load(x + at, mask=mask & (row >= begin), other=0.0)
    return own + tl.load(past + at, mask=mask & (row < begin) & has_past, other=0.0)


@triton.jit
def apply_delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    y: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Token by token, on some columns of one head's state, which stay in registers."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    run, head = runs + 4 * tl.program_id(0), tl.program_id(1)
    key, value = tl.arange(0, PADDED)[:, None], tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    own, exists = (head * KEY_SIZE + key) * VALUE_SIZE + value, (key < KEY_SIZE) & (value < VALUE_SIZE)
    read = tl.load(run + 2 + tl.zeros_like(key)).to(tl.int64)
    state = tl.load(states + read * HEADS * KEY_SIZE * VALUE_SIZE + own, mask=exists & (read >= 0), other=0.0)
    rate, bias = tl.load(rates + head), tl.load(biases + head)

    for row in tl.range(tl.load(run).to(tl.int64), tl.load(run + 1).to(tl.int64), num_stages=3):
        inputs = qkv + row * (2 * KEYS + HEADS * VALUE_SIZE)
        q_at = inputs + head // (HEADS // KEY_HEADS) * KEY_SIZE + key
        q, k = (
            tl.load(q_at, mask=key < KEY_SIZE, other=0.0),
            tl.load(q_at + KEYS, mask=key < KEY_SIZE, other=0.0),
        )
        q, k = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        v = tl.load(inputs + 2 * KEYS + head * VALUE_SIZE + value, mask=value < VALUE_SIZE, other=0.0)
        a = tl.load(gates + 2 * row * HEADS + head).to(tl.float32) + bias
        strength = tl.sigmoid(tl.load(gates + (2 * row + 1) * HEADS + head).to(tl.float32))
        state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        state += k * (strength * (v - tl.sum(k * state, axis=0, keep_dims=True)))
        to = y + (row * HEADS + head) * VALUE_SIZE + value
        tl.store(to, tl.sum(q * state, axis=0, keep_dims=True), mask=value < VALUE_SIZE)

    tl.debug_barrier()
    tl.store(states + tl.load(run + 3).to(tl.int64) * HEADS * KEY_SIZE * VALUE_SIZE + own, state, mask=exists)
