"""GPT-2: learned positions, LayerNorm and GELU, with a bias on every projection."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.kernels.operands import Linear, Norm, PagedCache
from sglang_repro.runtime.models.loader import Loader, Projection
from sglang_repro.runtime.models.model import Model, refuse_settings


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class GPT2(Model):
    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.of_tokens[tokens].float() + self.of_positions[positions]

    def attention(self, x: Tensor, layer: Layer, cache: PagedCache) -> Tensor:
        ops = self.ops
        x = ops.layer_norm(x, layer.attention_norm)
        q, k, v = ops.split_heads(ops.linear(x, layer.qkv), self.heads)
        return ops.linear(ops.attention(q, k, v, cache), layer.out)

    def mlp(self, x: Tensor, layer: Layer) -> Tensor:
        ops = self.ops
        x = ops.layer_norm(x, layer.mlp_norm)
        return ops.linear(ops.gelu(ops.linear(x, layer.up)), layer.down)

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.linear(self.ops.layer_norm(x, self.norm), self.head)

    # The rest reads a checkpoint.

    @classmethod
    def configure(cls, checkpoint: Checkpoint) -> ModelConfig:
        refuse_settings(
            checkpoint.config,
            activation_function="gelu_new",
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            add_cross_attention=False,
        )
        config = ModelConfig.of(checkpoint)
        hidden, heads = config.hidden_size, config.heads
        inner = config.settings.n_inner or 4 * hidden
        return replace(config, kv_heads=heads, head_size=hidden // heads, mlp_size=inner, mlp_matrices=2)

    def __init__(self, load: Loader) -> None:
        # OpenAI's own files have no prefix, and store the causal mask as if it were a weight.
        self._prefix = "transformer." * ("transformer.wte.weight" in load.weights)
        load.weights.ignore(".attn.bias", ".attn.masked_bias")
        super().__init__(load)

    def load_layer(self, load: Loader, index: int) -> Layer:
        hidden, inner, at = self.config.hidden_size, self.config.mlp_size, f"h.{index}"

        def projection(name: str, outputs: int, inputs: int) -> Projection:
            return load.projection(f"{self._prefix}{at}.{name}", outputs, inputs, True, transposed=True)

        return Layer(
            self._norm(load, f"{at}.ln_1"),
            load.qkv(*projection("attn.c_attn", 3 * hidden, hidden).split(hidden)),
            load.out(projection("attn.c_proj", hidden, hidden)),
            self._norm(load, f"{at}.ln_2"),
            load.up(projection("mlp.c_fc", inner, hidden)),
            load.down(projection("mlp.c_proj", hidden, inner)),
        )

    def load_ends(self, load: Loader) -> None:
        self.of_tokens = load.embedding(f"{self._prefix}wte", self.config.vocabulary)
        self.of_positions = load.embedding(f"{self._prefix}wpe", self.config.context_length)
        self.norm, self.head = self._norm(load, "ln_f"), load.head(self.of_tokens)

    def _norm(self, load: Loader, name: str) -> Norm:
        epsilon = self.config.settings.layer_norm_epsilon
        return load.norm(self._prefix + name, self.config.hidden_size, epsilon, biased=True)
