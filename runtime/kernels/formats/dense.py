"""Weights as plain floating-point numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_repro.runtime.kernels.operands import Matrix


class Dense(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.outputs, self.weight = len(weight), weight.to(dtype).contiguous()
        self.bias = None if bias is None else bias.to(self.weight)

    @staticmethod
    def bytes_each(dtype: torch.dtype) -> float:
        return dtype.itemsize

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)
