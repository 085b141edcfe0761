"""What a model asks of its kernels.

A call covers half a layer and returns what that half adds to the residual stream. The sum is left to the
model, which leaves a place for an all-reduce or for a mixture of experts.
"""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from sglang_repro.runtime.kernels.batch import Batch

Packed = TypeVar("Packed")
Plan = TypeVar("Plan")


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


class Kernels(Protocol[Packed, Plan]):
    """Activations are float32 matrices with a row per token."""

    name: str
    instructions: str | None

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
