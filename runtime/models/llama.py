"""The Llama family: Llama 2 and 3, Mistral, Mixtral, Qwen2 and Qwen3."""

from typing import Any

import torch
from torch import Tensor

from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.kernels.interface import AttentionWeights, Kernels, MlpWeights, Norm
from sglang_repro.runtime.models.config import ModelConfig
from sglang_repro.runtime.models.experts import Experts
from sglang_repro.runtime.models.weights import Weights


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels[Any, Any]) -> None:
        self.config = config
        self._kernels = kernels
        load = _Loader(config, weights, kernels)
        table = (config.vocabulary, config.hidden_size)
        self._embedding = weights.take("model.embed_tokens.weight", *table)
        self._layers = [(load.attention(index), load.mlp(index)) for index in range(len(config.windows))]
        self._norm = load.norm("model.norm", config.hidden_size)
        tied = config.tied_embeddings and "lm_head.weight" not in weights
        self._head = kernels.pack(self._embedding if tied else weights.take("lm_head.weight", *table))
        weights.refuse_unused()

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens].float()

    def forward(self, x: Tensor, batch: Batch, pool: list[Tensor], wanted_rows: list[int]) -> Tensor:
        """Write the batch's KV into each layer's pool, and return the final states of the wanted rows."""
        kernels = self._kernels
        angles = torch.from_numpy(batch.positions)[:, None] * self.config.rope_frequencies
        plan = kernels.plan(batch, angles.cos() * self.config.rope_gain, angles.sin() * self.config.rope_gain)

        for (attention, mlp), layer_pool in zip(self._layers, pool, strict=True):
            x += kernels.attention(x, attention, layer_pool, plan)
            if layer_pool is pool[-1]:  # All KV is written: the other rows have no further use.
                x = x[wanted_rows]
            x += mlp.mix(x, kernels) if isinstance(mlp, Experts) else kernels.mlp(x, mlp)
        return x

    def logits(self, states: Tensor) -> Tensor:
        return self._kernels.linear(states, self._head, self._norm)


class _Loader:
    """Maps the checkpoint's names to packed weights."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels[Any, Any]) -> None:
        self._config, self._weights, self._kernels = config, weights, kernels

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self._weights.take(f"{name}.weight", size).float(), self._config.norm_epsilon)

    def attention(self, index: int) -> AttentionWeights[Any]:
        config, at = self._config, f"model.layers.{index}.self_attn"
        hidden, size = config.hidden_size, config.head_size
        q, kv = config.heads * size, config.kv_heads * size
        return AttentionWeights(
            norm=self.norm(f"model.layers.{index}.input_layernorm", hidden),
            qkv=self._stack(at, {"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, config.qkv_bias),
            out=self._stack(at, {"o_proj": hidden}, q, config.out_bias),
            window=config.windows[index],
            query_norm=self.norm(f"{at}.q_norm", size) if config.head_norms else None,
            key_norm=self.norm(f"{at}.k_norm", size) if config.head_norms else None,
        )

    def mlp(self, index: int) -> MlpWeights[Any] | Experts:
        config, layer = self._config, f"model.layers.{index}"
        norm = self.norm(f"{layer}.post_attention_layernorm", config.hidden_size)
        if not config.experts:
            return self._one_mlp(f"{layer}.mlp", norm, "gate_proj", "up_proj", "down_proj")
        at = f"{layer}.block_sparse_moe"
        return Experts(
            router=self._stack(at, {"gate": config.experts}, config.hidden_size, biased=False),
            experts=[
                self._one_mlp(f"{at}.experts.{n}", norm, "w1", "w3", "w2") for n in range(config.experts)
            ],
            per_token=config.experts_per_token,
        )

    def _one_mlp(self, at: str, norm: Norm, gate: str, up: str, down: str) -> MlpWeights[Any]:
        hidden, inner, biased = self._config.hidden_size, self._config.mlp_size, self._config.mlp_bias
        gate_up = self._stack(at, {gate: inner, up: inner}, hidden, biased, gated=True)
        return MlpWeights(norm, gate_up, self._stack(at, {down: hidden}, inner, biased))

    def _stack(self, at: str, outputs: dict[str, int], inputs: int, biased: bool, gated: bool = False) -> Any:
        """Projections of one input become one product."""
        take = self._weights.take
        weight = torch.cat([take(f"{at}.{name}.weight", rows, inputs) for name, rows in outputs.items()])
        biases = [take(f"{at}.{name}.bias", rows) for name, rows in outputs.items() if biased]
        return self._kernels.pack(weight, torch.cat(biases) if biased else None, gated=gated)
