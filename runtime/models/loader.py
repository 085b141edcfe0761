"""Takes tensors from a checkpoint by name, keeps one rank's share, and lays that out for the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.kernels.operands import Matrix, Norm, Table
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.models.weights import Weights


@dataclass(frozen=True)
class Projection:
    """Some rows and columns of one of the checkpoint's matrices."""

    name: str
    stored: Tensor
    """[outputs, inputs], not yet read from its file."""
    bias: Tensor | None
    rows: Tensor
    inputs: slice = field(default_factory=lambda: slice(None))

    @classmethod
    def whole(cls, name: str, stored: Tensor, bias: Tensor | None = None) -> "Projection":
        return cls(name, stored, bias, torch.arange(len(stored)))

    def outputs(self, own: slice | Tensor) -> "Projection":
        return replace(self, rows=self.rows[own], bias=None if self.bias is None else self.bias[own])


@dataclass(frozen=True)
class Loader:
    config: ModelConfig
    weights: Weights
    ops: Kernels
    shard: Shard
    adapt: Callable[[Matrix, Sequence[Projection]], Matrix] | None = None
    """Sees each matrix with what it was made of, and may put another in its place."""

    @property
    def unadapted(self) -> "Loader":
        return replace(self, adapt=None)

    def projection(
        self, name: str, outputs: int, inputs: int, biased: bool = False, *, transposed: bool = False
    ) -> Projection:
        take, at = self.weights.take, f"{name}.weight"
        weight = take(at, inputs, outputs).T if transposed else take(at, outputs, inputs)
        bias = take(f"{name}.bias", outputs) if biased else None
        return Projection.whole(name, weight, bias)

    def norm(self, name: str, size: int, epsilon: float, biased: bool = False) -> Norm:
        bias = self.floats(f"{name}.bias", size) if biased else None
        return Norm(self.floats(f"{name}.weight", size), epsilon, bias)

    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor, which stays in float32."""
        return self.weights.take(name, *shape).to(self.ops.device, torch.float32, copy=True)

    def embedding(self, name: str, rows: int) -> Table:
        return self.ops.pack_table(self.weights.take(f"{name}.weight", rows, self.config.hidden_size))

    def head(self, embedding: Table, name: str = "lm_head") -> Matrix:
        config = self.config
        if config.tied_embeddings and f"{name}.weight" not in self.weights:
            return self.ops.pack(embedding, sensitive=True) if isinstance(embedding, Tensor) else embedding
        biased = config.biased is None and f"{name}.bias" in self.weights
        return self.sensitive(self.projection(name, config.vocabulary, config.hidden_size, biased))

    def sensitive(self, projection: Projection) -> Matrix:
        """A head or a router, which takes no adapter, and which quantising spares."""
        return self.unadapted.stacked([projection], sensitive=True)

    # A rank has some outputs of the projections from the residual stream, and so some inputs of those back.

    def qkv(self, q: Projection, k: Projection, v: Projection) -> Matrix:
        query, kv = (self.shard.columns(heads) for heads in (self.shard.query_heads, self.shard.kv_heads))
        return self.stacked([q.outputs(query), k.outputs(kv), v.outputs(kv)])

    def out(self, projection: Projection) -> Matrix:
        return self._partial_sum(projection, self.shard.columns(self.shard.query_heads))

    def mlp(self, *projections: Projection) -> tuple[Matrix, Matrix]:
        """Takes the gate (if there is one), up and down projections. Gate and up become one matrix."""
        ups = [one.outputs(self.shard.mlp) for one in projections[:-1]]
        return self.stacked(ups, gated=len(ups) == 2), self._partial_sum(projections[-1], self.shard.mlp)

    def stacked(self, parts: list[Projection], gated: bool = False, *, sensitive: bool = False) -> Matrix:
        """Joins projections of the same input into one matrix. It is a copy, so the file can be unmapped."""
        weights = [
            part.stored[:, part.inputs].index_select(0, part.rows.to(part.stored.device)) for part in parts
        ]
        biases = [torch.zeros(len(part.rows)) if part.bias is None else part.bias for part in parts]
        bias = torch.cat(biases) if any(part.bias is not None for part in parts) else None
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        matrix = self.ops.pack(weight, bias, gated=gated, sensitive=sensitive)
        return self.adapt(matrix, parts) if self.adapt else matrix

    def _partial_sum(self, whole: Projection, inputs: slice) -> Matrix:
        return self.stacked([replace(whole, inputs=inputs, bias=whole.bias if self.shard.is_first else None)])
