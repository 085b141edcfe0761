"""The sizes of a language model, under the names that Transformers gives them in every architecture."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from transformers import CONFIG_MAPPING

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.layer_cache import FullCache, LayerCache, WindowCache
from sglang_repro.inputs.tokenizer import Tokenizer

DEFAULT_POOL_BYTES = 2**30


def transformers_config(checkpoint: Checkpoint) -> Any:
    """config.json with its defaults."""
    try:
        return CONFIG_MAPPING[_read_as(checkpoint.config)].from_dict(copy.deepcopy(checkpoint.config))
    except Exception as error:  # Its validators raise classes of their own.
        raise ValueError(f"the config.json of {checkpoint.name!r} is not valid: {error}") from error


def refuse_settings(settings: Mapping[str, Any], **implemented: Any) -> None:
    """For settings of config.json that are implemented at one value only."""
    for name, value in implemented.items():
        if settings.get(name) not in (None, value):
            raise ValueError(f"the model's setting {name}={settings[name]} is not implemented")


def _read_as(raw: dict[str, Any]) -> str:
    """A `model_type` that Transformers does not know gets Llama's defaults, or Qwen's way with windows."""
    if (kind := str(raw.get("model_type"))) not in CONFIG_MAPPING:
        return "qwen2" if "use_sliding_window" in raw else "llama"
    return "ministral" if kind == "mistral" and "layer_types" in raw else kind  # As AutoConfig does.


def _setting(config: Any, name: str) -> Any:
    is_read = hasattr(type(config), name) or name in config.attribute_map
    return getattr(config, name, None) if is_read or config.model_type not in CONFIG_MAPPING else None


def _caches(config: Any, kv_heads: int, head_size: int) -> tuple[LayerCache, ...]:
    full, window = FullCache(kv_heads, head_size), _setting(config, "sliding_window")
    sliding = WindowCache(kv_heads, head_size, window) if window else full
    kinds = _setting(config, "layer_types") or ["sliding_attention"] * config.num_hidden_layers
    return tuple(sliding if kind == "sliding_attention" else full for kind in kinds)


def _eos_ids(checkpoint: Checkpoint, default: Any) -> frozenset[int]:
    files = checkpoint.optional_json("generation_config.json"), checkpoint.config, checkpoint.text_config
    named = [file["eos_token_id"] for file in files if file.get("eos_token_id") is not None] or [default]
    return frozenset(token for ids in named for token in ([ids] if isinstance(ids, int) else ids or []))


def _context_length(config: Any) -> int:
    """Scaled RoPE reaches `factor` times as far as the model was trained. Llama 3 states its reach itself."""
    rope, stated = getattr(config, "rope_parameters", None) or {}, int(config.max_position_embeddings)
    if rope.get("rope_type") not in ("linear", "yarn"):
        return stated
    trained = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(trained * (rope.get("factor") or 1)))


@dataclass(frozen=True)
class ModelConfig:
    settings: Any
    """Transformers' config of the language model, for what is particular to one architecture."""
    vocabulary: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    caches: tuple[LayerCache, ...]
    """One for each layer."""
    tied_embeddings: bool
    eos_ids: frozenset[int]
    stored_dtype: torch.dtype
    mlp_size: int
    mlp_matrices: int = 3
    """2 without a gate."""
    experts: int = 0
    """0 for one plain MLP."""
    experts_per_token: int = 0
    biased: frozenset[str] | None = None
    """The parts of a layer that have a bias; None for those that have one in the checkpoint."""
    head_norms: bool = False
    """Whether each head's query and key are normalised."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        whole = transformers_config(checkpoint)
        config = whole.get_text_config()
        if not hasattr(config, "max_position_embeddings") or not hasattr(config, "num_attention_heads"):
            raise ValueError(
                f"the config.json of {checkpoint.name!r} is not that of a decoder-only transformer"
            )
        heads = config.num_attention_heads
        if heads % (kv_heads := _setting(config, "num_key_value_heads") or heads):
            raise ValueError(f"num_key_value_heads={kv_heads} does not divide num_attention_heads={heads}")
        # Transformers' models with RoPE read `head_dim` whether they declare it or not.
        stated = getattr(config, "head_dim", None) if hasattr(config, "rope_parameters") else None
        head_size = stated or _setting(config, "head_dim") or config.hidden_size // heads
        return cls(
            settings=config,
            vocabulary=config.vocab_size,
            hidden_size=config.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            context_length=_context_length(config),
            caches=_caches(config, kv_heads, head_size),
            tied_embeddings=bool(config.tie_word_embeddings or getattr(whole, "tie_word_embeddings", False)),
            eos_ids=_eos_ids(checkpoint, config.eos_token_id),
            stored_dtype=whole.dtype if isinstance(whole.dtype, torch.dtype) else torch.float16,
            mlp_size=getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        )

    def setting(self, name: str) -> Any:
        """None also for a key of config.json that Transformers' class of this model does not read."""
        return _setting(self.settings, name)

    def with_eos_of(self, tokenizer: Tokenizer) -> Self:
        """A tuned model's end of turn is often named by its tokenizer alone."""
        return replace(self, eos_ids=self.eos_ids | tokenizer.end_ids())

    @property
    def layers(self) -> int:
        return len(self.caches)

    @property
    def parameters(self) -> int:
        """Of the matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        each = attention + self.mlp_matrices * self.mlp_size * max(self.experts, 1)
        return self.hidden_size * (self.layers * each + self.vocabulary * (2 - self.tied_embeddings))

    @property
    def default_kv_tokens(self) -> int:
        """On a CPU."""
        return max(self.context_length, DEFAULT_POOL_BYTES // self.kv_bytes_per_token(torch.float32))

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return sum(cache.numbers_per_token for cache in self.caches) * dtype.itemsize
