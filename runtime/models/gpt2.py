"""GPT-2: learned positions, LayerNorm and GELU, with a bias on every projection."""

from typing import Any, ClassVar

from torch import Tensor

from sglang_repro.runtime.kernels.operands import PagedCache, Table
from sglang_repro.runtime.models.model import Model


class GPT2(Model):
    tensors: ClassVar = {
        "embedding": "transformer.wte",
        "position_embedding": "transformer.wpe",
        "attention_norm": "transformer.h.{}.ln_1",
        "qkv": "transformer.h.{}.attn.c_attn",
        "out": "transformer.h.{}.attn.c_proj",
        "mlp_norm": "transformer.h.{}.ln_2",
        "mlp": ("transformer.h.{}.mlp.c_fc", "transformer.h.{}.mlp.c_proj"),
        "norm": "transformer.ln_f",
        "head": "lm_head",
    }
    ignored_tensors = (".attn.bias", ".attn.masked_bias")  # OpenAI's files hold the causal mask.
    layout = ("transposed",)
    implemented: ClassVar = {
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    position_embedding: Table

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.embedding[tokens].float() + self.position_embedding[positions]

    def attention(self, x: Tensor, layer: Any, cache: PagedCache) -> Tensor:
        ops = self.ops
        x = ops.layer_norm(x, layer.attention_norm)
        q, k, v = ops.split_heads(ops.linear(x, layer.qkv), self.heads)
        return ops.linear(ops.attention(q, k, v, cache), layer.out)

    def mlp(self, x: Tensor, layer: Any) -> Tensor:
        ops, (up, down) = self.ops, layer.mlp
        x = ops.layer_norm(x, layer.mlp_norm)
        return ops.linear(ops.gelu(ops.linear(x, up)), down)

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.linear(self.ops.layer_norm(x, self.norm), self.head)
