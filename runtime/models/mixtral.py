"""Mixtral and Qwen3-MoE: a Llama with a mixture of experts in the place of each MLP."""

from typing import Any, ClassVar

from torch import Tensor

from sglang_repro.runtime.models.llama import LAYER, Llama


def _tensors(block: str, *matrices: str) -> dict[str, str | tuple[str, ...]]:
    experts = (f"{LAYER}{block}.gate", *(f"{LAYER}{block}.experts.{{}}.{name}" for name in matrices))
    return {part: names for part, names in Llama.tensors.items() if part != "mlp"} | {"experts": experts}


class Mixtral(Llama):
    tensors: ClassVar = _tensors("block_sparse_moe", "w1", "w3", "w2")

    def mlp(self, x: Tensor, layer: Any) -> Tensor:
        return self.ops.experts(self.ops.rms_norm(x, layer.mlp_norm), layer.experts)


class Qwen3Moe(Mixtral):
    tensors: ClassVar = _tensors("mlp", "gate_proj", "up_proj", "down_proj")
    implemented: ClassVar = Llama.implemented | {
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }
