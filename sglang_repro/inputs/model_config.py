"""The sizes of a language model, under the names that Transformers gives them in every architecture."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import CONFIG_MAPPING

from sglang_repro.inputs.checkpoint import Checkpoint

DEFAULT_POOL_BYTES = 2**30


def transformers_config(checkpoint: Checkpoint) -> Any:
    """config.json with its defaults. A `model_type` that Transformers does not know gets Llama's."""
    known = kind if (kind := checkpoint.config.get("model_type")) in CONFIG_MAPPING else "llama"
    try:
        return CONFIG_MAPPING[known].from_dict(copy.deepcopy(checkpoint.config))
    except Exception as error:  # Its validators raise classes of their own.
        raise ValueError(f"the config.json of {checkpoint.name!r} is not valid: {error}") from error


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
    windows: tuple[int, ...]
    """For each layer, how many positions a token sees."""
    tied_embeddings: bool
    eos_ids: frozenset[int]
    stored_dtype: torch.dtype
    mlp_size: int
    mlp_matrices: int = 3
    """2 without a gate."""
    experts: int = 0
    """0 for one plain MLP."""
    experts_per_token: int = 0

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        whole = transformers_config(checkpoint)
        config = whole.get_text_config()
        if not hasattr(config, "max_position_embeddings") or not hasattr(config, "num_attention_heads"):
            raise ValueError(
                f"the config.json of {checkpoint.name!r} is not that of a decoder-only transformer"
            )
        heads = config.num_attention_heads
        if heads % (kv_heads := getattr(config, "num_key_value_heads", None) or heads):
            raise ValueError(f"num_key_value_heads={kv_heads} does not divide num_attention_heads={heads}")
        eos = checkpoint.optional_json("generation_config.json").get("eos_token_id")
        eos = config.eos_token_id if eos is None else eos
        return cls(
            settings=config,
            vocabulary=config.vocab_size,
            hidden_size=config.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
            context_length=(context := _context_length(config)),
            windows=(context,) * config.num_hidden_layers,
            tied_embeddings=bool(config.tie_word_embeddings or getattr(whole, "tie_word_embeddings", False)),
            eos_ids=frozenset([eos] if isinstance(eos, int) else eos or []),
            stored_dtype=whole.dtype if isinstance(whole.dtype, torch.dtype) else torch.float16,
            mlp_size=getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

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
        return self.layers * 2 * self.kv_heads * self.head_size * dtype.itemsize
