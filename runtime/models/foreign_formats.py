"""Names the format of a quantised checkpoint, so that it is not refused for a tensor that it lacks."""

from collections.abc import Collection
from typing import Any

from sglang_repro.inputs.checkpoint import Checkpoint, format_refusal, read_json

# Tools that do not write their settings into config.json keep them in one of these.
_SETTINGS_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}
_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "modelopt": "ModelOpt"}
_TENSOR_ENDINGS = {
    ".g_idx": "GPTQ",
    ".qweight": "GPTQ or AWQ",
    ".q_weight": "EXL2",
    ".absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".weight_packed": "compressed-tensors",
    ".weight_scale_2": "NVFP4",
    ".weight_scale": "scales beside weights that are not fp8",
    ".weight_scale_inv": "scales beside weights that are not fp8",
    ".biases": "MLX",
}


def refuse_config(checkpoint: Checkpoint) -> None:
    """Refuses a checkpoint whose settings name any quantised format but fp8 and mxfp4."""
    configs = checkpoint.config, checkpoint.text_config
    if any("group_size" in (one.get("quantization") or ()) for one in configs):
        raise format_refusal(checkpoint.name, "MLX")
    sources = {"quantization_config": _settings(checkpoint)}
    if file := checkpoint.file(name := "hf_quant_config.json"):
        sources[name] = {"quant_method": "modelopt", **(read_json(file).get("quantization") or {})}
    for source, settings in sources.items():
        if settings and (format_name := _foreign_format(settings)):
            raise format_refusal(checkpoint.name, f"{format_name}, by its {source}")
    for name, format_name in _SETTINGS_FILES.items():
        if checkpoint.file(name):
            raise format_refusal(checkpoint.name, f"{format_name}, by its {name}")


def refuse_tensors(model: str, names: Collection[str]) -> None:
    for ending, format_name in _TENSOR_ENDINGS.items():
        for name in names:
            if name.endswith(ending):
                raise format_refusal(model, f"{format_name}, by its tensor {name}")


def fp8_block(checkpoint: Checkpoint) -> list[int]:
    """The rows and columns that share a scale, where a matrix has a grid of them."""
    settings = _settings(checkpoint)
    for scheme in _schemes(settings):
        if block := scheme.get("block_structure") or (scheme.get("group_size") and [1, scheme["group_size"]]):
            return list(block)
    return settings.get("weight_block_size") or [128, 128]


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    configs, keys = (checkpoint.config, checkpoint.text_config), ("quantization_config", "compression_config")
    return next((config[key] for config in configs for key in keys if config.get(key)), {})


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """How compressed-tensors says that each group of matrices is held."""
    groups = settings.get("config_groups") or {}
    return [group["weights"] for group in groups.values() if group.get("weights")]


def _foreign_format(settings: dict[str, Any]) -> str | None:
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = str(settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "unnamed"))
    algorithm = settings.get("quant_algo") or ""
    if method in ("fp8", "fbgemm_fp8", "mxfp4") or (method, algorithm) == ("modelopt", "FP8"):
        return None
    if method != "compressed-tensors":
        return f"{_METHODS.get(method, method)} {algorithm}".strip()
    if settings.get("transform_config"):
        return "compressed-tensors with transforms"
    kinds = sorted({f"{one.get('type')}{one.get('num_bits')}" for one in _schemes(settings)})
    return None if kinds == ["float8"] else " ".join([method, *kinds])
