"""The sizes of a language model, under the names that Transformers gives them in every architecture."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from transformers import CONFIG_MAPPING

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.layer_cache import LayerCache
from sglang_repro.inputs.mixers import Attention, LatentAttention, Mixer, Recurrence, Shape
from sglang_repro.inputs.tokenizer import Tokenizer

DEFAULT_POOL_BYTES = 2**30
# What a family always has, so that its config.json does not say.
_GATED_ATTENTION = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_UNGATED_MLP = ("nemotron", "nemotron_h", "gpt2", "gpt_neox", "opt", "phi", "starcoder2")


def transformers_config(checkpoint: Checkpoint) -> Any:
    """config.json with its defaults."""
    raw = checkpoint.config
    if raw.get("model_type") not in CONFIG_MAPPING:
        raw = raw | (raw.get("text_config") or {})
    try:
        return CONFIG_MAPPING[_read_as(raw)].from_dict(copy.deepcopy(raw))
    except Exception as error:  # Its validators raise classes of their own.
        raise ValueError(f"the config.json of {checkpoint.name!r} is not valid: {error}") from error


def refuse_settings(settings: Mapping[str, Any], **implemented: Any) -> None:
    """For settings of config.json that are implemented at one value only."""
    for name, value in implemented.items():
        if settings.get(name) not in (None, value):
            raise ValueError(f"the model's setting {name}={settings[name]} is not implemented")


def _read_as(raw: dict[str, Any]) -> str:
    """A `model_type` that Transformers does not know is read as the family whose settings it has."""
    if (kind := str(raw.get("model_type"))) not in CONFIG_MAPPING:
        return "deepseek_v3" if "kv_lora_rank" in raw else "qwen2" if "use_sliding_window" in raw else "llama"
    return "ministral" if kind == "mistral" and "layer_types" in raw else kind  # As AutoConfig does.


def _setting(config: Any, name: str) -> Any:
    is_read = hasattr(type(config), name) or name in config.attribute_map
    return getattr(config, name, None) if is_read or config.model_type not in CONFIG_MAPPING else None


def _size(config: Any, *names: str) -> int:
    """Families name one size differently. 0 if the model has no such thing."""
    return next((size for name in names if isinstance(size := _setting(config, name), int) and size), 0)


def _attention(config: Any, window: int | None = None) -> Attention:
    heads = config.num_attention_heads
    if heads % (kv_heads := _setting(config, "num_key_value_heads") or heads):
        raise ValueError(f"num_key_value_heads={kv_heads} does not divide num_attention_heads={heads}")
    # Transformers' models with RoPE read `head_dim` whether they declare it or not.
    stated = getattr(config, "head_dim", None) if hasattr(config, "rope_parameters") else None
    size = stated or _setting(config, "head_dim") or config.hidden_size // heads
    is_gated = config.model_type in _GATED_ATTENTION
    return Attention(heads, size, kv_heads=kv_heads, window=window, is_gated=is_gated)


def _mixer(config: Any, kind: str) -> Mixer | None:
    """None for a kind of layer that is not understood."""
    if kind in ("mlp", "moe"):
        return Mixer()
    if kind == "conv" and (kernel := _size(config, "conv_L_cache")):
        return Recurrence(config.hidden_size, 1, key_heads=0, key_size=0, kernel=kernel)
    if kind == "linear_attention":
        recurrence = Recurrence(
            _size(config, "linear_num_value_heads", "mamba_num_heads", "mamba_n_heads"),
            _size(config, "linear_value_head_dim", "mamba_head_dim", "mamba_d_head"),
            key_heads=_size(config, "linear_num_key_heads", "n_groups", "mamba_n_groups"),
            key_size=_size(config, "linear_key_head_dim", "ssm_state_size", "mamba_d_state"),
            kernel=_size(config, "linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv"),
        )
        return recurrence if all(vars(recurrence).values()) else None
    if kind in ("full_attention", "indexed_attention") and _size(config, "kv_lora_rank"):
        return LatentAttention(
            config.num_attention_heads,
            config.qk_nope_head_dim + config.qk_rope_head_dim,
            rotated_size=config.qk_rope_head_dim,
            value_size=config.v_head_dim,
            query_rank=_size(config, "q_lora_rank"),
            latent_size=config.kv_lora_rank,
            index_heads=_size(config, "index_n_heads"),
            index_size=_size(config, "index_head_dim"),
            index_keys=_size(config, "index_topk"),
        )
    windows = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    if kind in windows:
        return _attention(config, _setting(config, windows[kind]))
    return _attention(config) if kind == "full_attention" else None


def _mlps(config: Any, kinds: list[str]) -> dict[str, Any]:
    """The fields of `ModelConfig` that describe the MLPs and experts."""
    size = _size(config, "intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim")
    sizes = {"mlp_size": size or 4 * config.hidden_size}
    sizes["mlp_matrices"] = 2 if config.model_type in _UNGATED_MLP else 3
    if stand_alone := kinds.count("mlp") + kinds.count("moe"):
        sizes["layers_without_mlp"], dense = len(kinds) - stand_alone, kinds.count("mlp")
    elif (sparse := _setting(config, "moe_layers")) is not None:
        dense = len(kinds) - len(sparse)
    else:
        dense = list(_setting(config, "mlp_layer_types") or ()).count("dense")
        dense = dense or _size(config, "first_k_dense_replace", "num_dense_layers")
        dense = dense or len(_setting(config, "mlp_only_layers") or ())
    experts = _size(config, "num_local_experts", "n_routed_experts", "num_experts")
    if experts < 2 or dense == (stand_alone or len(kinds)):
        return sizes
    each = _size(config, "moe_intermediate_size", "intermediate_size")
    shared = _size(config, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
    shared = shared or each * (_size(config, "n_shared_experts") or config.model_type == "llama4_text")
    return sizes | {
        "experts": experts,
        "experts_per_token": _size(config, "num_experts_per_tok", "top_k_experts"),
        "expert_size": each,
        "shared_expert_size": sizes["mlp_size"] if _setting(config, "enable_moe_block") else shared,
        "dense_layers": dense,
    }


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
    mixers: tuple[Mixer, ...]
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
    expert_size: int = 0
    shared_expert_size: int = 0
    """The size of the MLP that every token goes through beside its experts."""
    dense_layers: int = 0
    """How many layers of a model with experts have a plain MLP instead."""
    layers_without_mlp: int = 0
    quantization: Mapping[str, Any] = field(default_factory=dict)
    """The `quantization_config` of config.json."""
    unknown_layers: frozenset[str] = frozenset()
    """Kinds of layer that are not understood, and are counted as full attention."""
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
        usual = "sliding_attention" if _setting(config, "sliding_window") else "full_attention"
        kinds = list(_setting(config, "layer_types") or [usual] * config.num_hidden_layers)
        varies = getattr(config, "is_heterogeneous", False)
        each = list(config.per_layer_config) if varies else [config] * len(kinds)
        mixers, first = list(map(_mixer, each, kinds)), _attention(each[0])
        stored = whole.dtype or config.dtype
        return cls(
            settings=config,
            vocabulary=config.vocab_size,
            hidden_size=config.hidden_size,
            heads=first.heads,
            kv_heads=first.kv_heads,
            head_size=first.head_size,
            context_length=_context_length(config),
            mixers=tuple(mixer or first for mixer in mixers),
            tied_embeddings=any(getattr(one, "tie_word_embeddings", False) for one in (config, whole)),
            eos_ids=_eos_ids(checkpoint, getattr(config, "eos_token_id", None)),
            stored_dtype=stored if isinstance(stored, torch.dtype) else torch.float16,
            quantization=checkpoint.text_config.get("quantization_config") or {},
            unknown_layers=frozenset(kind for kind, mixer in zip(kinds, mixers, strict=True) if not mixer),
            **_mlps(each[0], kinds),
        )

    def setting(self, name: str) -> Any:
        """None also for a key of config.json that Transformers' class of this model does not read."""
        return _setting(self.settings, name)

    def with_eos_of(self, tokenizer: Tokenizer) -> Self:
        """A tuned model's end of turn is often named by its tokenizer alone."""
        return replace(self, eos_ids=self.eos_ids | tokenizer.end_ids())

    @cached_property
    def caches(self) -> tuple[LayerCache, ...]:
        return tuple(mixer.cache for mixer in self.mixers)

    @property
    def layers(self) -> int:
        return len(self.mixers)

    @property
    def expert_layers(self) -> int:
        return self.layers - self.layers_without_mlp - self.dense_layers if self.experts else 0

    @property
    def expert_parameters(self) -> int:
        """In one expert of one layer."""
        return self.mlp_matrices * (self.expert_size or self.mlp_size) * self.hidden_size

    def matrices(self, ranks: int = 1) -> tuple[Counter[Shape], Counter[Shape]]:
        """A rank's matrices by shape: those of the mixers, and of the MLPs. Routed experts are left out."""
        hidden, sparse, mlps = self.hidden_size, self.expert_layers, Counter[Shape]()
        mixers = Counter(shape for mixer in self.mixers for shape in mixer.on_one_of(ranks).matrices(hidden))
        dense = self.layers - self.layers_without_mlp - sparse
        for size, layers in (self.mlp_size // ranks, dense), (self.shared_expert_size // ranks, sparse):
            mlps[(self.mlp_matrices - 1) * size, hidden] += layers * bool(size)
            mlps[hidden, size] += layers * bool(size)
        mixers[self.experts, hidden] += sparse  # The router, which is quantised only where they are.
        return +mixers, +mlps

    @property
    def dense_parameters(self) -> int:
        """In those of the layers' matrices that every token goes through."""
        return sum(math.prod(shape) * count for part in self.matrices() for shape, count in part.items())

    @property
    def parameters(self) -> int:
        """Norms and biases are left out."""
        experts = self.expert_layers * self.experts * self.expert_parameters
        return (
            self.dense_parameters + experts + self.hidden_size * self.vocabulary * (2 - self.tied_embeddings)
        )

    @property
    def default_kv_tokens(self) -> int:
        """The default size of the pool on a CPU."""
        return max(self.context_length, DEFAULT_POOL_BYTES // self.kv_bytes_per_token(torch.float32))

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return sum(cache.numbers_per_token for cache in self.caches) * dtype.itemsize
