"""Widens the matrices of fp8 and mxfp4 checkpoints, which are stored as small numbers with scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
# They say how to round activations and the KV cache to fp8, which is not done here.
UNUSED_SCALES = (
    *("input_scale", "input_scale_ub", "activation_scale", "output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
)


def widen_fp8(name: str, numbers: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """To float32. There is a scale for the matrix, for each row, or for each block of this size."""
    wide, factors = numbers.float(), _factors(scales)
    factors = factors.reshape(*factors.shape, *[1] * (wide.ndim - factors.ndim))
    steps = dict(zip((-2, -1), block, strict=False)) if scales.ndim > 1 else {}
    for axis in range(-wide.ndim, 0):
        size, count, step = wide.shape[axis], factors.shape[axis], steps.get(axis, 1)
        if factors.ndim > wide.ndim or count not in (1, size, -(-size // step)):
            raise ValueError(
                f"the fp8 tensor {name} is {tuple(wide.shape)}, which its scales of "
                f"{tuple(scales.shape)} fit neither whole, by rows nor in blocks of {tuple(block)}"
            )
        if count not in (1, size):
            factors = factors.index_select(axis, torch.arange(size) // step)
    return wide.mul_(factors)


def widen_mxfp4(name: str, blocks: Tensor, scales: Tensor) -> Tensor:
    """From [expert, output, block, 16 bytes] to [expert, input, output], in bfloat16, which loses nothing."""
    if blocks.dtype != torch.uint8 or blocks.ndim != 4 or blocks.shape != (*scales.shape, 16):
        raise ValueError(f"the mxfp4 tensor {name} does not have 16 bytes for each of its scales")
    positive = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([positive, -positive])
    of_byte = torch.cartesian_prod(values, values).flip(1)  # The low four bits come first.
    wide = torch.empty(*blocks.shape, 2, dtype=torch.bfloat16)
    for expert, (own, factors) in enumerate(zip(blocks, scales, strict=True)):
        wide[expert] = of_byte[own.int()] * _factors(factors)[..., None, None]
    return wide.flatten(2).mT


def _factors(scales: Tensor) -> Tensor:
    """A byte is an exponent of 2."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
