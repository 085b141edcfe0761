"""Names the format of a quantised checkpoint, so that it is not refused for a tensor that it lacks."""

from collections.abc import Collection

from sglang_repro.inputs.checkpoint import Checkpoint, format_refusal

# Tools that do not write their settings into config.json keep them in one of these.
_SETTINGS_FILES = {
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
    "hf_quant_config.json": "ModelOpt",
}
_METHODS = {"gptq": "GPTQ", "awq": "AWQ"}
_TENSOR_ENDINGS = {
    ".g_idx": "GPTQ",
    ".qweight": "GPTQ or AWQ",
    ".q_weight": "EXL2",
    ".absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".weight_packed": "compressed-tensors",
    ".weight_scale": "fp8 or int8 with scales",
    ".weight_scale_inv": "fp8",
    ".biases": "MLX",
}


def refuse_quantised_config(checkpoint: Checkpoint) -> None:
    for config in (checkpoint.config, checkpoint.text_config):
        if config.get("quantization") and "group_size" in config["quantization"]:
            raise format_refusal(checkpoint.name, "MLX")
        if settings := config.get("quantization_config") or config.get("compression_config"):
            is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
            method = str(settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "unnamed"))
            raise format_refusal(
                checkpoint.name, f"{_METHODS.get(method, method)}, by its quantization_config"
            )
    for file, format_name in _SETTINGS_FILES.items():
        if checkpoint.file(file):
            raise format_refusal(checkpoint.name, f"{format_name}, by its {file}")


def refuse_quantised_tensors(model: str, names: Collection[str]) -> None:
    for ending, format_name in _TENSOR_ENDINGS.items():
        for name in names:
            if name.endswith(ending):
                raise format_refusal(model, f"{format_name}, by its tensor {name}")
