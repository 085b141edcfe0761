"""Maps a checkpoint's names to one shard's packed weights."""

from typing import Any

import torch
from torch import Tensor

from sglang_repro.runtime.kernels.interface import AttentionWeights, ExpertWeights, Kernels, MlpWeights, Norm
from sglang_repro.runtime.models.config import ModelConfig
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.models.weights import Weights

Rows = tuple[int, slice]
"""How many rows a matrix has, and which of them this shard holds."""


class Loader:
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels[Any, Any], shard: Shard
    ) -> None:
        self._config, self._weights, self._kernels, self._shard = config, weights, kernels, shard

    def ends(self) -> tuple[Tensor, Norm, Any]:
        """The embedding, and the final norm and output head."""
        config, weights = self._config, self._weights
        table = (config.vocabulary, config.hidden_size)
        embedding = weights.take("model.embed_tokens.weight", *table).to(self._kernels.device)
        is_tied = config.tied_embeddings and "lm_head.weight" not in weights
        head = self._kernels.pack(embedding if is_tied else weights.take("lm_head.weight", *table))
        return embedding, self._norm("model.norm", config.hidden_size), head

    def attention(self, index: int) -> AttentionWeights[Any]:
        config, at = self._config, f"model.layers.{index}.self_attn"
        size = config.head_size
        q = _rows(config.heads, self._shard.query_heads, size)
        kv = _rows(config.kv_heads, self._shard.kv_heads, size)
        return AttentionWeights(
            norm=self._norm(f"model.layers.{index}.input_layernorm", config.hidden_size),
            qkv=self._outward(at, {"q_proj": q, "k_proj": kv, "v_proj": kv}, config.qkv_bias),
            out=self._inward(f"{at}.o_proj", q, config.out_bias),
            window=config.windows[index],
            query_norm=self._norm(f"{at}.q_norm", size) if config.head_norms else None,
            key_norm=self._norm(f"{at}.k_norm", size) if config.head_norms else None,
        )

    def mlp(self, index: int) -> MlpWeights[Any] | ExpertWeights[Any]:
        config, layer = self._config, f"model.layers.{index}"
        norm = self._norm(f"{layer}.post_attention_layernorm", config.hidden_size)
        if not config.experts:
            return self._one_mlp(f"{layer}.mlp", norm, "gate_proj", "up_proj", "down_proj")
        at = f"{layer}.block_sparse_moe"
        return ExpertWeights(
            router=self._outward(at, {"gate": (config.experts, slice(None))}, biased=False),
            experts=[
                self._one_mlp(f"{at}.experts.{n}", norm, "w1", "w3", "w2") for n in range(config.experts)
            ],
            per_token=config.experts_per_token,
        )

    def _norm(self, name: str, size: int) -> Norm:
        gain = self._weights.take(f"{name}.weight", size).to(self._kernels.device, torch.float32)
        return Norm(gain, self._config.norm_epsilon)

    def _one_mlp(self, at: str, norm: Norm, gate: str, up: str, down: str) -> MlpWeights[Any]:
        inner, biased = _rows(self._config.mlp_size, self._shard.mlp, 1), self._config.mlp_bias
        gate_up = self._outward(at, {gate: inner, up: inner}, biased, gated=True)
        return MlpWeights(norm, gate_up, self._inward(f"{at}.{down}", inner, biased))

    def _outward(self, at: str, outputs: dict[str, Rows], biased: bool, gated: bool = False) -> Any:
        """Projections from the residual stream become one product. A shard has some of their outputs."""

        def stacked(kind: str, *inputs: int) -> Tensor:
            take = self._weights.take
            return torch.cat(
                [take(f"{at}.{name}.{kind}", n, *inputs, part=(own,)) for name, (n, own) in outputs.items()]
            )

        weight = stacked("weight", self._config.hidden_size)
        return self._kernels.pack(weight, stacked("bias") if biased else None, gated=gated)

    def _inward(self, name: str, inputs: Rows, biased: bool) -> Any:
        """A projection back to the stream. A shard has some of its inputs, and so gives a partial sum."""
        hidden, (count, own) = self._config.hidden_size, inputs
        weight = self._weights.take(f"{name}.weight", hidden, count, part=(slice(None), own))
        has_bias = biased and self._shard.is_first
        return self._kernels.pack(weight, self._weights.take(f"{name}.bias", hidden) if has_bias else None)


def _rows(units: int, own: range, each: int) -> Rows:
    return units * each, slice(own.start * each, own.stop * each)
