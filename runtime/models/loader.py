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

    def split(self, each: int) -> list["Projection"]:
        return [self.outputs(slice(at, at + each)) for at in range(0, len(self.rows), each)]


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
        def vector(kind: str) -> Tensor:
            return self.weights.take(f"{name}.{kind}", size).to(self.ops.device, torch.float32, copy=True)

        return Norm(vector("weight"), epsilon, vector("bias") if biased else None)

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

    def up(self, *gate_and_up: Projection) -> Matrix:
        return self.stacked([one.outputs(self.shard.mlp) for one in gate_and_up], len(gate_and_up) == 2)

    def down(self, projection: Projection) -> Matrix:
        return self._partial_sum(projection, self.shard.mlp)

    def mlp(self, *projections: Projection) -> tuple[Matrix, Matrix]:
        return self.up(*projections[:-1]), self.down(projections[-1])

    def stacked(self, parts: list[Projection], gated: bool = False, *, sensitive: bool = False) -> Matrix:
        """As one product. It is a copy, so nothing holds on to the file."""
        weights = [
            part.stored[:, part.inputs].index_select(0, part.rows.to(part.stored.device)) for part in parts
        ]
        biases = [part.bias for part in parts if part.bias is not None]
        if 0 < len(biases) < len(parts):
            biases = [torch.zeros(len(part.rows)) if part.bias is None else part.bias for part in parts]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        matrix = self.ops.pack(
            weight, torch.cat(biases) if biases else None, gated=gated, sensitive=sensitive
        )
        return self.adapt(matrix, parts) if self.adapt else matrix

    def _partial_sum(self, whole: Projection, inputs: slice) -> Matrix:
        return self.stacked([replace(whole, inputs=inputs, bias=whole.bias if self.shard.is_first else None)])
