"""The Llama family: RoPE, RMSNorm and a gated MLP."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.model_config import ModelConfig, refuse_settings
from sglang_repro.runtime.kernels.operands import PagedCache
from sglang_repro.runtime.models.model import Model

LAYER = "model.layers.{}."


class Llama(Model):
    tensors: ClassVar = {
        "embedding": "model.embed_tokens",
        "attention_norm": LAYER + "input_layernorm",
        "qkv": (LAYER + "self_attn.q_proj", LAYER + "self_attn.k_proj", LAYER + "self_attn.v_proj"),
        "head_norms": (LAYER + "self_attn.q_norm", LAYER + "self_attn.k_norm"),
        "out": LAYER + "self_attn.o_proj",
        "mlp_norm": LAYER + "post_attention_layernorm",
        "mlp": (LAYER + "mlp.gate_proj", LAYER + "mlp.up_proj", LAYER + "mlp.down_proj"),
        "norm": "model.norm",
        "head": "lm_head",
    }
    implemented: ClassVar[dict[str, Any]] = {"hidden_act": "silu", "rope_interleaved": False}
    implemented_rope: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 1, "rope_interleaved": False}

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.embedding[tokens]

    def attention(self, x: Tensor, layer: Any, cache: PagedCache) -> Tensor:
        ops = self.ops
        x = ops.rms_norm(x, layer.attention_norm)
        q, k, v = ops.split_heads(ops.linear(x, layer.qkv), self.heads)
        if layer.head_norms:
            q, k = map(ops.rms_norm, (q, k), layer.head_norms)
        q, k = ops.rope(q, k, self.rope, cache.positions)
        return ops.linear(ops.attention(q, k, v, cache), layer.out)

    def mlp(self, x: Tensor, layer: Any) -> Tensor:
        ops, (gate_up, down) = self.ops, layer.mlp
        x = ops.rms_norm(x, layer.mlp_norm)
        return ops.linear(ops.silu_and_mul(ops.linear(x, gate_up)), down)

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.linear(self.ops.rms_norm(x, self.norm), self.head)

    @classmethod
    def configure(cls, checkpoint: Checkpoint) -> ModelConfig:
        config, family = super().configure(checkpoint), checkpoint.text_config["model_type"]
        refuse_settings(config.settings.rope_parameters, **cls.implemented_rope)
        switches = {"qkv": "attention_bias", "out": "attention_bias", "mlp": "mlp_bias"}
        # What Qwen's families always have, their config.json does not say.
        biased = ["qkv"] if family == "qwen2" else [one for one, on in switches.items() if config.setting(on)]
        return replace(config, biased=frozenset(biased), head_norms=family in ("qwen3", "qwen3_moe"))
