"""The sizes of a language model, under the names that Transformers gives them in every architecture."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from transformers import CONFIG_MAPPING

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer

DEFAULT_POOL_BYTES = 2**30


def transformers_config(checkpoint: Checkpoint) -> Any:
    """config.json with its defaults."""
    try:
        return CONFIG_MAPPING[_read_as(checkpoint.config)].from_dict(copy.deepcopy(checkpoint.config))
    except Exception as error:  # Its validators raise classes of their own.
        raise ValueError(f"the config.json of {checkpoint.name!r} is not valid: {error}") from error


def _read_as(raw: dict[str, Any]) -> str:
    """A `model_type` that Transformers does not know is read as the Llama relative with those keys."""
    kind = str(raw.get("model_type"))
    if kind not in CONFIG_MAPPING:
        kind = "qwen2" if "use_sliding_window" in raw else "mistral" if "sliding_window" in raw else "llama"
    return "ministral" if kind == "mistral" and "layer_types" in raw else kind  # As AutoConfig does.


def _declared(config: Any, name: str) -> Any:
    """A config keeps any key of config.json, but its model reads only those that its class declares."""
    return getattr(config, name) if hasattr(type(config), name) else None


def _windows(config: Any, context: int) -> tuple[int, ...]:
    window = _declared(config, "sliding_window") or context
    kinds = _declared(config, "layer_types") or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else context for kind in kinds)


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
        return cls(
            settings=config,
            vocabulary=config.vocab_size,
            hidden_size=config.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
            context_length=(context := _context_length(config)),
            windows=_windows(config, context),
            tied_embeddings=bool(config.tie_word_embeddings or getattr(whole, "tie_word_embeddings", False)),
            eos_ids=_eos_ids(checkpoint, config.eos_token_id),
            stored_dtype=whole.dtype if isinstance(whole.dtype, torch.dtype) else torch.float16,
            mlp_size=getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        )

    def with_eos_of(self, tokenizer: Tokenizer) -> Self:
        """A tuned model's end of turn is often named by its tokenizer alone."""
        ids = tokenizer.encode_piece(tokenizer.chat_template.special_tokens.get("eos_token", ""))
        return replace(self, eos_ids=self.eos_ids.union(ids)) if len(ids) == 1 else self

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
