"""All experts' products in one Triton launch. The host never learns how many rows each one has."""

import triton
import triton.language as tl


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
