"""RoPE's frequencies, from a model's config."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from sglang_repro.inputs.devices import CPU
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.kernels.operands import Rope

# `dynamic` and `longrope` change their frequencies with the length, so cached keys would go stale.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def refuse_rope(raw: dict[str, Any]) -> None:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("the model's rope_parameters differ by the kind of layer, which is not implemented")
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ROPE_TYPES:
        known = ", ".join(ROPE_TYPES)
        raise ValueError(f"the model's rope_scaling type {kind!r} is not implemented; there are {known}")


def refuse_changing_rope(rope: dict[str, Any]) -> None:
    """`rope` may hold the settings of each kind of layer."""
    for own in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if "dynamic" in (kind := own.get("rope_type", "")) or kind == "longrope":
            raise ValueError(f"its rope_scaling type {kind!r} changes the frequencies with the length")


def load_rope(config: ModelConfig, device: torch.device) -> Rope:
    rope = config.settings.rope_parameters
    size = int(config.head_size * (rope.get("partial_rotary_factor") or 1))
    if rope["rope_type"] == "default":
        frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config.settings, CPU)
    return Rope(frequencies.to(device), gain)
