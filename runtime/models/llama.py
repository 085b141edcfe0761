"""The Llama family: Llama 2 and 3, Mistral, Qwen2 and Qwen3."""

from typing import Any, NamedTuple

from torch import Tensor

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.kernels.operands import Linear, Norm, PagedCache
from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.model import Model, refuse_settings
from sglang_repro.runtime.models.rope import load_rope, refuse_rope


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    head_norms: list[Norm]
    """Qwen3's, for queries and for keys."""
    out: Linear
    mlp_norm: Norm
    mlp: Any


class Llama(Model):
    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.embedding[tokens]

    def attention(self, x: Tensor, layer: Layer, cache: PagedCache) -> Tensor:
        ops = self.ops
        x = ops.rms_norm(x, layer.attention_norm)
        q, k, v = ops.split_heads(ops.linear(x, layer.qkv), self.heads)
        if layer.head_norms:
            q, k = map(ops.rms_norm, (q, k), layer.head_norms)
        q, k = ops.rope(q, k, self.rope, cache.positions)
        return ops.linear(ops.attention(q, k, v, cache), layer.out)

    def mlp(self, x: Tensor, layer: Layer) -> Tensor:
        ops, (gate_up, down) = self.ops, layer.mlp
        x = ops.rms_norm(x, layer.mlp_norm)
        return ops.linear(ops.silu_and_mul(ops.linear(x, gate_up)), down)

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.linear(self.ops.rms_norm(x, self.norm), self.head)

    # The rest reads a checkpoint.

    def __init__(self, load: Loader) -> None:
        self.rope = load_rope(load.config, load.ops.device)
        super().__init__(load)

    @classmethod
    def configure(cls, checkpoint: Checkpoint) -> ModelConfig:
        raw = checkpoint.text_config
        refuse_settings(raw, hidden_act="silu")
        refuse_rope(raw)
        return ModelConfig.of(checkpoint)

    def load_layer(self, load: Loader, index: int) -> Layer:
        config, settings, at = self.config, self.config.settings, f"model.layers.{index}"
        hidden, size, epsilon = config.hidden_size, config.head_size, settings.rms_norm_eps
        family = settings.model_type
        biased = family not in ("mistral", "mixtral", "qwen2") and getattr(settings, "attention_bias", False)
        q, k, v = (
            load.projection(f"{at}.self_attn.{name}_proj", heads * size, hidden, biased or family == "qwen2")
            for name, heads in (("q", config.heads), ("k", config.kv_heads), ("v", config.kv_heads))
        )
        head_norms = ("q_norm", "k_norm") * (family == "qwen3")
        return Layer(
            load.norm(f"{at}.input_layernorm", hidden, epsilon),
            load.qkv(q, k, v),
            [load.norm(f"{at}.self_attn.{name}", size, epsilon) for name in head_norms],
            load.out(load.projection(f"{at}.self_attn.o_proj", hidden, config.heads * size, biased)),
            load.norm(f"{at}.post_attention_layernorm", hidden, epsilon),
            self.load_mlp(load, at),
        )

    def load_mlp(self, load: Loader, at: str) -> Any:
        biased = getattr(self.config.settings, "mlp_bias", False)
        return load.gated_mlp(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj", f"{at}.mlp.down_proj", biased)

    def load_ends(self, load: Loader) -> None:
        self.embedding = load.embedding("model.embed_tokens", self.config.vocabulary)
        self.norm = load.norm("model.norm", self.config.hidden_size, self.config.settings.rms_norm_eps)
        self.head = load.head(self.embedding)
