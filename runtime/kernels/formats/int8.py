"""`quantization=int8` in plain PyTorch, which is its definition.

Weights and activations each get one scale a row, so that a product is one sum of integers. Alone, that would
lose too much: a few activations are a hundred times the rest, and would take the whole range. So both sides
are first rotated alike, which spreads those over their neighbours and leaves the product as it was. The idea
is QuaRot's (Ashkboos et al., 2024); the rotation here is a Hadamard matrix on blocks of 64.
"""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_repro.runtime.kernels.operands import Matrix

ROTATED = 64
HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / 8


def rotate(rows: Tensor) -> Tensor:
    """Its own inverse, but for the zeros that fill up the last block."""
    padded = F.pad(rows.float(), (0, -rows.shape[1] % ROTATED))
    return torch.matmul(padded.reshape(-1, ROTATED), HADAMARD).view_as(padded)


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The integers, and a column of scales."""
    rotated = rotate(rows)
    scales = rotated.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
    return (rotated / scales).round().to(torch.int8), scales


class Int8(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.outputs, self._inputs = weight.shape
        self._integers, self._scales = quantise(weight)
        self._bias = 0 if bias is None else bias.float()

    @staticmethod
    def bytes_each(dtype: torch.dtype) -> float:
        return 1

    def multiply(self, x: Tensor) -> Tensor:
        integers, scales = quantise(x)
        return F.linear(integers.float(), self._integers.float()) * scales * self._scales.T + self._bias

    def __getitem__(self, rows: Tensor) -> Tensor:
        return rotate(self._integers[rows] * self._scales[rows])[:, : self._inputs]
