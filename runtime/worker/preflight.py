"""Whether this machine can run a model on a GPU, found out before hours are spent on it."""

import torch

from sglang_repro.inputs.devices import available_bytes, choose_device
from sglang_repro.runtime.models.registry import OpenedModel


def require_room_and_weights(model_path: str, kv_tokens: int) -> None:
    device = choose_device("cuda")
    model = OpenedModel(model_path)
    needed = 2 * model.config.parameters + kv_tokens * model.config.kv_bytes_per_token(torch.float16)
    if needed > (free := available_bytes(device)):
        raise ValueError(
            f"{model_path} and {kv_tokens} tokens of KV need {needed / 1e9:.0f} GB, "
            f"and the GPU has {free / 1e9:.0f} GB free"
        )
    model.checkpoint.weight_files()  # A gated model shows its config to those who may not have its weights.
