"""Mixtral: a Llama with a mixture of experts in the place of each MLP."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.models.llama import LAYER, Llama

MOE = LAYER + "block_sparse_moe."


class Mixtral(Llama):
    tensors: ClassVar = {part: names for part, names in Llama.tensors.items() if part != "mlp"} | {
        "experts": (MOE + "gate", MOE + "experts.{}.w1", MOE + "experts.{}.w3", MOE + "experts.{}.w2")
    }

    def mlp(self, x: Tensor, layer: Any) -> Tensor:
        return self.ops.experts(self.ops.rms_norm(x, layer.mlp_norm), layer.experts)

    @classmethod
    def configure(cls, checkpoint: Checkpoint) -> ModelConfig:
        config = super().configure(checkpoint)
        experts, per_token = config.settings.num_local_experts, config.settings.num_experts_per_tok
        return replace(config, experts=experts, experts_per_token=per_token)
