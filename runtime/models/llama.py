"""The Llama family: Llama 2 and 3, Mistral, Mixtral, Qwen2 and Qwen3."""

from typing import Any

from torch import Tensor

from sglang_repro.runtime.devices import upload
from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.kernels.interface import ExpertWeights, Kernels
from sglang_repro.runtime.models.config import ModelConfig
from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.models.weights import Weights


class Llama:
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels[Any, Any], shard: Shard
    ) -> None:
        self.config, self.kernels, self.shard = config, kernels, shard
        load = Loader(config, weights, kernels, shard)
        self._frequencies = config.rope_frequencies.to(kernels.device)
        self._layers = [(load.attention(index), load.mlp(index)) for index in range(len(config.windows))]
        dense = [(attention, mlp) for attention, mlp in self._layers if not isinstance(mlp, ExpertWeights)]
        is_whole = len(shard.query_heads) == config.heads
        self._fused = kernels.fuse(dense) if dense and is_whole else None
        if shard.is_first:
            self._embedding, self._norm, self._head = load.ends()
            weights.refuse_unused()

    def embed(self, tokens: Tensor) -> Tensor:
        """Zeros on the other ranks, which get the first one's by a sum."""
        if not self.shard.is_first:
            return self._frequencies.new_zeros(len(tokens), self.config.hidden_size)
        return self._embedding[tokens].float()

    def plan(self, batch: Batch) -> Any:
        angles = upload(batch.positions, self.kernels.device)[:, None] * self._frequencies
        gain = self.config.rope_gain
        return self.kernels.plan(batch, angles.cos() * gain, angles.sin() * gain)

    def forward(self, x: Tensor, plan: Any, pool: list[Tensor], wanted_rows: Tensor | None = None) -> Tensor:
        """Write the batch's KV into each layer's pool, and return the final states of the wanted rows."""
        if self._fused and wanted_rows is not None:
            return self._fused(x, plan, pool, wanted_rows)
        kernels, summed = self.kernels, self.shard.sum_over_ranks
        x = summed(x)
        for (attention, mlp), layer_pool in zip(self._layers, pool, strict=True):
            x += summed(kernels.attention(x, attention, layer_pool, plan))
            if layer_pool is pool[-1] and wanted_rows is not None:
                x = x[wanted_rows]  # All KV is written: the other rows have no further use.
                if not len(x):
                    break
            x += summed(kernels.experts(x, mlp) if isinstance(mlp, ExpertWeights) else kernels.mlp(x, mlp))
        return x

    def logits(self, states: Tensor) -> Tensor:
        return self.kernels.linear(states, self._head, self._norm).float()
