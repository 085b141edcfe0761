"""`quantization=int8` in plain PyTorch, which is its definition.

Weights and activations each get one scale a row, so that a product is one sum of integers. Alone, that would
lose too much: a few activations are a hundred times the rest, and would take the whole range. So both sides
are first rotated alike, which spreads those over their neighbours and leaves the product as it was. The idea
is QuaRot's (Ashkboos et al., 2024); the rotation here is a Hadamard matrix on blocks of 64.
"""

from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_repro.runtime.kernels.operands import Linear, QuantisedTable, Table
from sglang_repro.runtime.kernels.reference import Kernels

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


class Quantised(NamedTuple):
    integers: Tensor
    scales: Tensor
    bias: Tensor | None


class Int8Kernels(Kernels):
    quantization = "int8"

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Linear:
        return Quantised(*quantise(weight), None if bias is None else bias.float())

    def pack_table(self, weight: Tensor) -> Table:
        layer, width = self.pack(weight), weight.shape[1]
        return QuantisedTable(layer, lambda at: rotate(layer.integers[at] * layer.scales[at])[:, :width])

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        integers, scales = quantise(x)
        y: Tensor = F.linear(integers.float(), layer.integers.float()) * scales * layer.scales.T
        return y if layer.bias is None else y + layer.bias
