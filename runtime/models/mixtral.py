"""Mixtral: a Llama with a mixture of experts in the place of each MLP."""

from dataclasses import replace

from torch import Tensor

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.kernels.operands import Experts
from sglang_repro.runtime.models.llama import Layer, Llama
from sglang_repro.runtime.models.loader import Loader


class Mixtral(Llama):
    def mlp(self, x: Tensor, layer: Layer) -> Tensor:
        return self.ops.experts(self.ops.rms_norm(x, layer.mlp_norm), layer.mlp)

    @classmethod
    def configure(cls, checkpoint: Checkpoint) -> ModelConfig:
        config = super().configure(checkpoint)
        experts, per_token = config.settings.num_local_experts, config.settings.num_experts_per_tok
        return replace(config, experts=experts, experts_per_token=per_token)

    def load_mlp(self, load: Loader, at: str) -> Experts:
        config, at = self.config, f"{at}.block_sparse_moe"
        router = self.ops.pack(*load.projection(f"{at}.gate", config.experts, config.hidden_size))
        names = ([f"{at}.experts.{number}.w{n}" for n in (1, 3, 2)] for number in range(config.experts))
        gate_up, down = zip(*(load.gated_mlp(gate, up, down) for gate, up, down in names), strict=True)
        return Experts(router, list(gate_up), list(down), config.experts_per_token)
