"""Puts a model's weights and its KV pool on one device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sglang_repro.inputs.devices import CPU, available_bytes, choose_dtype, dtype_name
from sglang_repro.inputs.layer_cache import DENSE, FullCache, LayerCache, PoolLayout
from sglang_repro.runtime.features.lora.adapters import Adapters
from sglang_repro.runtime.kernels import ON_GPU, choose_kernels
from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.worker.capacity import (
    cpu_pool_tokens,
    gpu_pool_tokens,
    require_host_room,
    room_beside_weights,
)
from sglang_repro.runtime.worker.cuda_graphs import cuda_capture
from sglang_repro.runtime.worker.model_runner import ModelRunner
from sglang_repro.runtime.worker.threads import default_threads


@dataclass(frozen=True)
class Placement:
    """The outcome of `place`, as plain data that another process can be sent."""

    kv_tokens: int
    dtype: str
    weight_bytes: float
    """The bytes of one weight, as the kernels read it."""
    kernels: str | None
    details: dict[str, Any]
    warnings: tuple[str, ...] = ()
    runs_ahead: bool = False
    """Whether a step can be queued before the last one's tokens are known."""
    layout: PoolLayout = DENSE


def place(
    model: OpenedModel, options: EngineOptions, device: torch.device, shard: Shard
) -> tuple[ModelRunner, Placement]:
    config = model.config
    dtype = choose_dtype(options.dtype, device, config.stored_dtype, options.quantization)
    caches = shard.caches(config)
    has_state = any(cache.state_bytes for cache in caches)
    kernels, warnings = choose_kernels(
        options.kernels, shard.heads, device, dtype, options.quantization, has_state=has_state
    )
    frees_windows = can_free_windows(caches, options, kernels.name)
    layout = PoolLayout.of(caches, dtype.itemsize, frees_windows=frees_windows)
    options.require_support(layout)
    stated = torch.bfloat16 if model.checkpoint.is_random else config.stored_dtype
    room_beside_weights(model, kernels, stated, options.tp)  # Before they are fetched.
    withheld = int(available_bytes(device) * (1 - (options.mem_fraction_static or 1)))
    adapters, weights = Adapters(kernels, options.lora_paths, model.sees_images), model.weights(device)
    room = room_beside_weights(model, kernels, weights.dtype, options.tp)  # A config may not say.
    try:
        loaded = model.cls(Loader(config, weights, kernels, shard, adapters.adapt))
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "the weights do not fit in the GPU's free memory; raise tp, or free the GPU"
        ) from error
    adapters.refuse_unused()
    kernels = loaded.ops  # A model may have had to fall back to the reference.

    details = {
        "device": device.type,
        "model_impl": loaded.implementation,
        "quantization": kernels.quantization,
        "instructions": kernels.instructions,
        "threads": (threads := default_threads()),
    }
    each = config.kv_bytes_per_token(dtype)
    require_host_room(options, (room if device == CPU else available_bytes(CPU)) // each)
    free = room if device == CPU else available_bytes(device)
    most = options.kv_tokens or layout.tokens_in(free - withheld, options.max_running)
    free -= layout.state_bytes * layout.state_slots(most, options.max_running)
    if device == CPU:
        each = max(each, layout.token_bytes)  # All ranks share this memory.
        kv_tokens = cpu_pool_tokens(config, options, (free - withheld) // each - options.host_kv_tokens)
        if kv_tokens < (options.kv_tokens or config.default_kv_tokens):
            warnings.append(f"Memory is short, so the KV pool holds only {kv_tokens} tokens.")
    else:
        details["gpu"] = torch.cuda.get_device_name(device)
        kv_tokens = gpu_pool_tokens(config, options, layout.token_bytes, free, withheld)

    runner = ModelRunner(
        loaded,
        kv_tokens,
        threads,
        tree_attention=options.tree_attention,
        host_kv_tokens=options.host_kv_tokens,
        adapters=adapters,
        layout=layout,
        state_slots=layout.state_slots(kv_tokens, options.max_running),
    )
    details["fused"] = runner.is_fused
    details["same_bits"] = runner.is_fused and loaded.implementation == "native"
    if device != CPU:
        can_capture = kernels.name == "triton" and loaded.equations is not None and not layout.state_bytes
        problem = _capture_graphs(runner) if options.cuda_graphs and can_capture else ""
        details["cuda_graphs"] = problem is None
        warnings += [problem] if problem else []
    # A recurrent state could not take back the row that is computed in vain at a reply's end.
    runs_ahead = options.overlap and not layout.state_bytes and (device != CPU or kernels.name in ON_GPU)
    weight_bytes = min(weights.dtype.itemsize, kernels.weight_bytes(weights.dtype))
    return runner, Placement(
        kv_tokens, dtype_name(dtype), weight_bytes, kernels.name, details, tuple(warnings), runs_ahead, layout
    )


def can_free_windows(caches: Sequence[LayerCache], options: EngineOptions, kernels: str) -> bool:
    """Freeing them puts window layers in the full layers' tensors. The host tier and FlashInfer cannot."""
    shapes = {cache.pool_shape(1) for cache in caches if isinstance(cache, FullCache)}
    return len(shapes) <= 1 and not options.host_kv_tokens and kernels != "flashinfer"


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
