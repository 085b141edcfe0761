"""Reads a Llama-family config, and refuses by name whatever the model would get wrong."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from sglang_repro.runtime.models.checkpoint import Checkpoint, read_json

DEFAULT_POOL_BYTES = 2**30
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
VISION_ARCHITECTURES = {
    "idefics3": "Idefics3ForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
    "llava_next": "LlavaNextForConditionalGeneration",
    "llava_next_video": "LlavaNextVideoForConditionalGeneration",
}
# `dynamic` and `longrope` change their frequencies with the length, so cached keys would go stale.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Settings that are implemented only at one value.
_FIXED = {
    "hidden_act": "silu",
    "quantization_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
}


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    windows: tuple[int, ...]
    """For each layer, how many positions a token sees."""
    norm_epsilon: float
    rope_frequencies: torch.Tensor
    rope_gain: float
    tied_embeddings: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool
    eos_ids: frozenset[int]
    experts: int
    """0 for one plain MLP."""
    experts_per_token: int
    stored_dtype: torch.dtype

    @property
    def parameters(self) -> int:
        """Of the matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        layers = len(self.windows) * (attention + 3 * self.mlp_size * max(self.experts, 1))
        return self.hidden_size * (layers + self.vocabulary * (2 - self.tied_embeddings))

    @property
    def default_kv_tokens(self) -> int:
        """On a CPU."""
        return max(self.context_length, DEFAULT_POOL_BYTES // self.kv_bytes_per_token(torch.float32))

    @property
    def kv_numbers_per_token(self) -> int:
        return len(self.windows) * 2 * self.kv_heads * self.head_size

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return self.kv_numbers_per_token * dtype.itemsize


def load_config(checkpoint: Checkpoint) -> ModelConfig:
    """Of the language model, where a vision model has one inside."""
    raw = checkpoint.config
    _refuse_architecture(raw, ARCHITECTURES | VISION_ARCHITECTURES)
    if raw["model_type"] in VISION_ARCHITECTURES:
        # The inner model's class has no fixed name.
        raw = {**raw, "model_type": "llama", **(raw.get("text_config") or {}), "architectures": None}
        raw["quantization_config"] = raw.get("quantization_config") or checkpoint.config.get(
            "quantization_config"
        )
        _refuse_architecture(raw, ARCHITECTURES)
    _refuse_settings(raw)
    whole = checkpoint.transformers_config()
    config = whole.get_text_config()

    family = config.model_type
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads={kv_heads} does not divide num_attention_heads={heads}")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    frequencies, gain = _rope(config, head_size)
    attention_bias = family in ("llama", "qwen3") and config.attention_bias

    generation = checkpoint.folder / "generation_config.json"
    eos = read_json(generation).get("eos_token_id") if generation.is_file() else None
    eos = config.eos_token_id if eos is None else eos
    return ModelConfig(
        vocabulary=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context_length=config.max_position_embeddings,
        windows=_windows(config),
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=frequencies,
        rope_gain=gain,
        tied_embeddings=bool(config.tie_word_embeddings or getattr(whole, "tie_word_embeddings", False)),
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norms=family == "qwen3",
        eos_ids=frozenset([eos] if isinstance(eos, int) else eos or []),
        experts=config.num_local_experts if family == "mixtral" else 0,
        experts_per_token=config.num_experts_per_tok if family == "mixtral" else 0,
        stored_dtype=whole.dtype if isinstance(whole.dtype, torch.dtype) else torch.float16,
    )


def _refuse_architecture(raw: dict[str, Any], known: dict[str, str]) -> None:
    family = raw.get("model_type")
    named = raw.get("architectures") or []
    if family not in known or (named and known[family] not in named):
        raise ValueError(
            f"the architecture {', '.join(named) or family} (model_type={family}) is not implemented; "
            f"there are {', '.join(known.values())}"
        )


def _refuse_settings(raw: dict[str, Any]) -> None:
    family = raw["model_type"]
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    for setting, implemented in _FIXED.items():
        if (value := rope.get(setting, raw.get(setting))) not in (None, implemented):
            raise ValueError(f"the model's setting {setting}={value} is not implemented")
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in ROPE_TYPES:
        raise ValueError(
            f"the model's rope_scaling type {rope_type!r} is not implemented; "
            f"there are {', '.join(ROPE_TYPES)}"
        )
    sliding = ["sliding_attention"] if family.startswith("qwen") else []
    for kind in raw.get("layer_types") or []:
        if kind not in ["full_attention", *sliding]:
            raise ValueError(f"the model's layer_types value {kind!r} is not implemented for {family}")


def _rope(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, torch.device("cpu"))
    return frequencies, gain


def _windows(config: Any) -> tuple[int, ...]:
    if config.model_type.startswith("qwen"):
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        sliding = [config.model_type in ("mistral", "mixtral")] * config.num_hidden_layers
    return tuple((slides and config.sliding_window) or config.max_position_embeddings for slides in sliding)
