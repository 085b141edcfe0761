"""Mixtral's mixture of experts, which stands where a Llama has its one MLP."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sglang_repro.runtime.kernels.interface import Kernels, MlpWeights


@dataclass(frozen=True)
class Experts:
    router: Any
    experts: list[MlpWeights[Any]]
    """All with the same norm."""
    per_token: int

    def mix(self, x: Tensor, kernels: Kernels[Any, Any]) -> Tensor:
        scores, chosen = kernels.linear(x, self.router, self.experts[0].norm).topk(self.per_token)
        shares = scores.softmax(dim=1)
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows, rank = (chosen == number).nonzero(as_tuple=True)
            y.index_add_(0, rows, kernels.mlp(x[rows], self.experts[number]) * shares[rows, rank, None])
        return y
