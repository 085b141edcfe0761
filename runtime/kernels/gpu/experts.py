"""All experts' products in one Triton launch. The host never learns how many rows each one has."""

from typing import NamedTuple

import triton
import triton.language as tl


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int


def blocks_for(rows_each: float, *, is_roomy: bool) -> Blocks:
    """By the mean rows of an expert. Tuned on an H100."""
    if rows_each <= 8:
        return Blocks(16, 64, 256, 4)
    return Blocks(128, 256, 128, 8) if rows_each >= 64 and is_roomy else Blocks(64, 128, 128, 4)


@triton.jit
def expert_products(
    x: tl.tensor,
    weight_addresses: tl.tensor,
    y: tl.tensor,
    choices: tl.tensor,
    bounds: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """y[c] = weight[e] @ x[c // PER_ROW], for each c in choices[bounds[e] : bounds[e + 1]].

    Each expert's choices are cut into blocks of ROWS, and a program counts its way to one of them.
    """
    each = tl.minimum(tl.arange(0, PADDED), EXPERTS)
    blocks = tl.cdiv(tl.load(bounds + tl.minimum(each + 1, EXPERTS)) - tl.load(bounds + each), ROWS)
    is_before = tl.cumsum(blocks, 0) <= tl.program_id(1)
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    block = tl.program_id(1) - tl.sum(tl.where(is_before, blocks, 0))
    place, end = tl.load(bounds + expert) + block * ROWS + tl.arange(0, ROWS), tl.load(bounds + expert + 1)
    choice = tl.load(choices + tl.minimum(place, end - 1))[:, None]
    weight = tl.multiple_of(tl.load(weight_addresses + expert).to(x.dtype), 16)
    output = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows_at = x + choice // PER_ROW * INPUTS
    columns_at = weight + tl.minimum(output, OUTPUTS - 1).to(tl.int64) * INPUTS
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        rows = tl.load(rows_at + k[None, :], mask=k[None, :] < INPUTS, other=0.0)
        columns = tl.load(columns_at + k[:, None], mask=k[:, None] < INPUTS, other=0.0)
        sums = tl.dot(rows, columns, sums, input_precision="ieee")
    tl.store(y + choice * OUTPUTS + output, sums, mask=(place[:, None] < end) & (output < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def sort_choices(
    chosen: tl.tensor, choices: tl.tensor, bounds: tl.tensor, count: int, BLOCK: tl.constexpr
) -> None:
    """A counting sort by expert, with a program for each, and one more for the last bound."""
    expert, place = tl.program_id(0), 0
    for first in range(0, count, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        place += tl.sum((tl.load(chosen + choice, mask=choice < count, other=expert) < expert).to(tl.int32))
    tl.store(bounds + expert, place)
    for first in range(0, count, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        is_own = (tl.load(chosen + choice, mask=choice < count, other=-1) == expert).to(tl.int32)
        tl.store(choices + place + tl.cumsum(is_own, 0) - 1, choice, mask=is_own == 1)
        place += tl.sum(is_own)
