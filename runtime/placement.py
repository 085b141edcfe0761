"""Puts a model's weights and its KV pool on one device."""

from dataclasses import dataclass
from typing import Any

import torch

from sglang_repro.runtime.device_runner import DeviceRunner
from sglang_repro.runtime.devices import CPU, available_bytes, choose_dtype, dtype_name
from sglang_repro.runtime.kernels import ON_GPU, choose_kernels
from sglang_repro.runtime.models.config import ModelConfig
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.models.opened import OpenedModel
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.options import STEP_TOKENS, EngineOptions
from sglang_repro.runtime.runner import LOGIT_ROWS, ModelRunner

# Beside a step's activations: graphs, the libraries' workspaces, and the allocator's waste.
SPARE_GPU_BYTES = 2**30


@dataclass(frozen=True)
class Placement:
    """What came of it, as plain data."""

    kv_tokens: int
    dtype: str
    kernels: str | None
    details: dict[str, Any]
    warnings: tuple[str, ...] = ()
    runs_ahead: bool = False
    """Whether a step can be queued before the last one's tokens are known."""


def place(
    model: OpenedModel, options: EngineOptions, device: torch.device, shard: Shard
) -> tuple[ModelRunner, Placement]:
    config, dtype = model.config, choose_dtype(options.dtype, device, model.config.stored_dtype)
    kernels, warnings = choose_kernels(options.kernels, shard.heads, device, dtype)
    _require_memory(model, 2 if kernels.name == "cpu" else dtype.itemsize, device, options.tp)
    try:
        llama = Llama(config, model.checkpoint.open_weights(), kernels, shard)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "the weights do not fit in the GPU's free memory; raise tp, or free the GPU"
        ) from error

    details = {
        "device": device.type,
        "instructions": kernels.instructions,
        "threads": torch.get_num_threads(),
    }
    if device == CPU:
        kv_tokens = options.kv_tokens or config.default_kv_tokens
    else:
        details["gpu"] = torch.cuda.get_device_name(device)
        each = config.kv_bytes_per_token(dtype) // config.kv_heads * shard.heads.kv
        kv_tokens = gpu_pool_tokens(config, options, each, available_bytes(device))

    is_queued = device != CPU or kernels.name in ON_GPU
    runner = (DeviceRunner if is_queued else ModelRunner)(
        llama, kv_tokens, tree_attention=options.tree_attention
    )
    if isinstance(runner, DeviceRunner) and device != CPU:
        problem = _capture_graphs(runner) if options.cuda_graphs and kernels.name == "triton" else ""
        details["cuda_graphs"] = problem is None
        warnings += [problem] if problem else []
    runs_ahead = is_queued and options.overlap
    return runner, Placement(kv_tokens, dtype_name(dtype), kernels.name, details, tuple(warnings), runs_ahead)


def gpu_pool_tokens(config: ModelConfig, options: EngineOptions, bytes_each: int, free_bytes: int) -> int:
    """All that is left once the longest step has its activations, unless `kv_tokens` asks for less."""
    rows = options.step_tokens or STEP_TOKENS["cuda"]
    widest = 6 * config.mlp_size * max(config.experts_per_token, 1) + 48 * config.hidden_size
    kept = SPARE_GPU_BYTES + rows * widest + 48 * LOGIT_ROWS * config.vocabulary
    room = max(0, free_bytes - kept) // bytes_each
    if options.kv_tokens is None and room < min(config.context_length, 1024):
        raise ValueError(
            f"the weights leave {free_bytes / 1e9:.1f} GB of the GPU, room for {room} tokens of KV; "
            "lower step_tokens, raise tp, or set kv_tokens"
        )
    if (options.kv_tokens or 0) > room:
        raise ValueError(
            f"kv_tokens={options.kv_tokens} does not fit: the GPU has room for {room}; "
            "lower kv_tokens or step_tokens, or raise tp"
        )
    return options.kv_tokens or room


def _require_memory(model: OpenedModel, bytes_each: int, device: torch.device, ranks: int) -> None:
    """Before any weights are fetched, and before the system would end the process without a word."""
    needed, present = (
        model.config.parameters * bytes_each // (1 if device == CPU else ranks),
        available_bytes(device),
    )
    if needed > present:
        has = f"this machine has {present / 1e9:.0f} GB"
        if device != CPU:
            has = f"the GPU has {present / 1e9:.0f} GB free; raise tp, which is {ranks}"
        raise ValueError(f"the weights of {model.checkpoint.name!r} need {needed / 1e9:.0f} GB, and {has}")


def _capture_graphs(runner: DeviceRunner) -> str | None:
    """Returns what went wrong, if anything did."""
    from sglang_repro.runtime.kernels.gpu.graphs import cuda_capture

    try:
        runner.capture_graphs(cuda_capture())
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "the GPU has no room for CUDA graphs; lower kv_tokens, or set cuda_graphs=false"
        ) from error
    except RuntimeError as error:
        return f"Running without CUDA graphs, whose capture failed: {str(error).strip().splitlines()[0]}"
    return None
