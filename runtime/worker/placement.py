"""Puts a model's weights and its KV pool on one device."""

from dataclasses import dataclass
from typing import Any

import torch

from sglang_repro.inputs.devices import CPU, available_bytes, choose_dtype, dtype_name
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.kernels import ON_GPU, choose_kernels
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.options import STEP_TOKENS, EngineOptions
from sglang_repro.runtime.worker.cuda_graphs import cuda_capture
from sglang_repro.runtime.worker.model_runner import LOGIT_ROWS, ModelRunner
from sglang_repro.runtime.worker.threads import default_threads

# Python, torch and a step's activations.
SPARE_CPU_BYTES = 2**29
# Beside a step's activations: graphs, the libraries' workspaces, and the allocator's waste.
SPARE_GPU_BYTES = 2**30


@dataclass(frozen=True)
class Placement:
    """What came of it, as plain data."""

    kv_tokens: int
    dtype: str
    weight_bytes: int
    """Of each number, as the kernels read it."""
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
    stated = torch.bfloat16 if model.checkpoint.is_random else config.stored_dtype
    _room_beside_weights(model, kernels, stated, options.tp)  # Before they are fetched.
    weights = model.weights()
    room = _room_beside_weights(model, kernels, weights.dtype, options.tp)  # A config may not say.
    try:
        loaded = model.cls(Loader(config, weights, kernels, shard))
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "the weights do not fit in the GPU's free memory; raise tp, or free the GPU"
        ) from error

    details = {
        "device": device.type,
        "instructions": kernels.instructions,
        "threads": (threads := default_threads()),
    }
    if device == CPU:
        kv_tokens = _cpu_pool_tokens(config, options, room // config.kv_bytes_per_token(dtype))
        if kv_tokens < (options.kv_tokens or config.default_kv_tokens):
            warnings.append(f"Memory is short, so the KV pool holds only {kv_tokens} tokens.")
    else:
        details["gpu"] = torch.cuda.get_device_name(device)
        each = config.kv_bytes_per_token(dtype) // config.kv_heads * shard.heads.kv
        kv_tokens = gpu_pool_tokens(config, options, each, available_bytes(device))

    runner = ModelRunner(loaded, kv_tokens, threads, tree_attention=options.tree_attention)
    details["fused"] = runner.is_fused
    if device != CPU:
        problem = _capture_graphs(runner) if options.cuda_graphs and kernels.name == "triton" else ""
        details["cuda_graphs"] = problem is None
        warnings += [problem] if problem else []
    runs_ahead = options.overlap and (device != CPU or kernels.name in ON_GPU)
    weight_bytes = min(weights.dtype.itemsize, dtype.itemsize)
    return runner, Placement(
        kv_tokens, dtype_name(dtype), weight_bytes, kernels.name, details, tuple(warnings), runs_ahead
    )


def _cpu_pool_tokens(config: ModelConfig, options: EngineOptions, room: int) -> int:
    """The pool's pages are taken as it fills, so one that is too large would end the process much later."""
    if (least := options.kv_tokens or min(config.context_length, 1024)) > room:
        raise ValueError(
            f"kv_tokens={least} does not fit: this machine has room for {room} beside the weights"
        )
    return options.kv_tokens or min(config.default_kv_tokens, room)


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


def _room_beside_weights(model: OpenedModel, kernels: Kernels, stored: torch.dtype, ranks: int) -> int:
    """Refuses weights that do not fit, before the system would end the process without a word."""
    config, is_cpu = model.config, kernels.device == CPU
    # The SIMD kernels keep weights as they are stored, and the others convert them. An embedding stays.
    each = (stored if kernels.name == "cpu" else kernels.dtype).itemsize
    table = config.vocabulary * config.hidden_size
    needed = (config.parameters - table * (not config.tied_embeddings)) * each + table * stored.itemsize
    needed = needed + ranks * SPARE_CPU_BYTES if is_cpu else needed // ranks
    if needed > (present := available_bytes(kernels.device)):
        has = f"this machine has {present / 1e9:.1f} GB for this process"
        if not is_cpu:
            has = f"the GPU has {present / 1e9:.0f} GB free; raise tp, which is {ranks}"
        raise ValueError(f"the weights of {model.checkpoint.name!r} need {needed / 1e9:.1f} GB, and {has}")
    return present - needed


def _capture_graphs(runner: ModelRunner) -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        runner.capture_graphs(cuda_capture())
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "the GPU has no room for CUDA graphs; lower kv_tokens, or set cuda_graphs=false"
        ) from error
    except RuntimeError as error:
        return f"Running without CUDA graphs, whose capture failed: {str(error).strip().splitlines()[0]}"
    return None
