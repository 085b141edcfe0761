"""What a model asks of its kernels.

A call covers half a layer and returns what that half adds to the residual stream. The sum is left to the
model, which leaves a place for an all-reduce. Where nothing comes between them, the layers may be fused.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from sglang_repro.runtime.kernels.batch import Batch

Packed = TypeVar("Packed")
Plan = TypeVar("Plan")
AllLayers = Callable[[Tensor, Plan, list[Tensor], Tensor], Tensor]
"""From embeddings, a plan, each layer's pool and the wanted rows, to the final states of those rows."""


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


@dataclass(frozen=True)
class Norm:
    """RMS normalisation, with a float32 gain."""

    gain: Tensor
    epsilon: float


@dataclass(frozen=True)
class AttentionWeights(Generic[Packed]):
    norm: Norm
    qkv: Packed
    out: Packed
    window: int
    """How many positions a token sees, itself included."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class MlpWeights(Generic[Packed]):
    norm: Norm
    gate_up: Packed
    down: Packed


@dataclass(frozen=True)
class ExpertWeights(Generic[Packed]):
    """Mixtral's mixture of experts, which stands where a Llama has its one MLP."""

    router: Packed
    experts: list[MlpWeights[Packed]]
    """All with the same norm."""
    per_token: int


class Kernels(Protocol[Packed, Plan]):
    """Activations are matrices with a row per token: float32 going in, and `dtype` coming out."""

    name: str
    instructions: str | None
    device: torch.device
    dtype: torch.dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Packed:
        """Lay out a layer once. A gated one stacks gate above up, and gives `silu(gate) * up`."""

    def plan(self, batch: Batch, cos: Tensor, sin: Tensor) -> Plan:
        """Prepare what all layers of a step share. `cos` and `sin` are [row, head size / 2]."""

    def linear(self, x: Tensor, layer: Packed, norm: Norm | None = None) -> Tensor: ...

    def attention(self, x: Tensor, weights: AttentionWeights[Packed], pool: Tensor, plan: Plan) -> Tensor:
        """`pool` is one layer's [keys or values, KV head, slot, head size].

        Every row's key and value must be written before any row attends: a request may read a prefix that
        another one computes in the same step.
        """

    def mlp(self, x: Tensor, weights: MlpWeights[Packed]) -> Tensor: ...

    def fuse(
        self, layers: Sequence[tuple[AttentionWeights[Packed], MlpWeights[Packed]]]
    ) -> AllLayers[Plan] | None:
        """All the layers as one call, if these kernels gain by that."""
        return None

    def mask(self, logits: Tensor, allowed: Tensor) -> None:
        """Bar tokens in place. `allowed` has bytes for each row, with a bit for each token, lowest first."""
        bits = allowed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=allowed.device)
        logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] & 1 == 0, -torch.inf)

    def route(self, x: Tensor, weights: ExpertWeights[Packed]) -> tuple[Tensor, Tensor]:
        """For each row, its experts and the share of each."""
        scores, chosen = self.linear(x, weights.router, weights.experts[0].norm).topk(weights.per_token)
        return chosen, scores.float().softmax(dim=1)

    def experts(self, x: Tensor, weights: ExpertWeights[Packed]) -> Tensor:
        chosen, shares = self.route(x, weights)
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows, rank = (chosen == number).nonzero(as_tuple=True)
            y.index_add_(0, rows, self.mlp(x[rows], weights.experts[number]) * shares[rows, rank, None])
        return y
