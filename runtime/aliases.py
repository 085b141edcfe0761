"""SGLang's keywords for its engine, as ours."""

from collections.abc import Mapping
from typing import Any

from sglang_repro.protocol import Unsupported, require_flag

RENAMED = {
    "tp_size": "tp",
    "tensor_parallel_size": "tp",
    "dp_size": "replicas",
    "data_parallel_size": "replicas",
    "max_total_tokens": "kv_tokens",
    "chunked_prefill_size": "step_tokens",
    "max_running_requests": "max_running",
    "schedule_policy": "schedule",
    "radix_eviction_policy": "eviction",
    "random_seed": "seed",
    "attention_backend": "kernels",
}
# A flag of theirs, and what it sets when it is true.
FLAGS = {
    "disable_radix_cache": ("cache", "none"),
    "disable_cuda_graph": ("cuda_graphs", False),
    "disable_overlap_schedule": ("overlap", False),
    "disable_jump_forward": ("jump_forward", False),
}
# They change no answer here. A model that needs remote code is refused as it loads.
IGNORED = {"log_level", "enable_lora", "max_loras_per_batch", "cuda_graph_max_bs", "trust_remote_code"}

_DTYPES = {"half": "float16", "float": "float32"}


def in_our_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    ours: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for theirs, value in settings.items():
        if (setting := _translated(theirs, value)) is None:
            continue
        name, ours[name] = setting
        if spelled.setdefault(name, theirs) != theirs:
            raise ValueError(f"give only one of {spelled[name]} and {theirs}")
    if spelled.get("seed") == "random_seed":  # Theirs seeds the sampling too.
        ours.setdefault("sampling_seed", ours["seed"])
    return ours


def _translated(name: str, value: Any) -> tuple[str, Any] | None:
    """None if it asks for the default."""
    if name in FLAGS:
        require_flag(name, value)
        return FLAGS[name] if value else None
    match name, value:
        case ("quantization", None) | ("load_format", "auto"):
            return None
        case "chunked_prefill_size", -1:
            return "chunked_prefill", False
        case "load_format", "dummy":
            return "random_weights", True
        case "load_format", _:
            raise Unsupported(f"load_format={value} is not implemented; choose auto, dummy")
        case "dtype", str():
            return name, _DTYPES.get(value, value)
        case "lora_paths", [*entries]:  # Each is "name=folder", or a folder that is its own name.
            pairs = (str(entry).partition("=") for entry in entries)
            return name, {adapter: folder or adapter for adapter, _, folder in pairs}
    if name in IGNORED or (name in RENAMED and value is None):
        return None
    return RENAMED.get(name, name), value
