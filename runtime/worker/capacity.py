"""Whether the weights fit in a device's memory, and how large a KV pool fits beside them."""

import torch

from sglang_repro.inputs.devices import CPU, available_bytes
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.options import STEP_TOKENS, EngineOptions
from sglang_repro.runtime.worker.model_runner import LOGIT_ROWS

# Python, torch and a step's activations.
SPARE_CPU_BYTES = 2**29
# Beside a step's activations: graphs, the libraries' workspaces, and the allocator's waste.
SPARE_GPU_BYTES = 2**30


def require_host_room(options: EngineOptions, room: int) -> None:
    if options.host_kv_tokens > room:
        raise ValueError(
            f"host_kv_tokens={options.host_kv_tokens} does not fit: this machine has room for {room}"
        )


def cpu_pool_tokens(config: ModelConfig, options: EngineOptions, room: int) -> int:
    """The pool's pages are taken as it fills, so one that is too large would end the process much later."""
    if (least := options.kv_tokens or min(config.context_length, 1024)) > room:
        raise ValueError(
            f"kv_tokens={least} does not fit: this machine has room for {max(room, 0)} beside the weights"
            + _within_share(options)
        )
    return options.kv_tokens or min(config.default_kv_tokens, room)


def gpu_pool_tokens(
    config: ModelConfig, options: EngineOptions, bytes_each: int, free_bytes: int, withheld: int = 0
) -> int:
    """All that is left once the longest step has its activations, unless `kv_tokens` asks for less."""
    rows = options.step_tokens or STEP_TOKENS["cuda"]
    rows += 0 if options.chunked_prefill else config.context_length  # A whole prompt then joins a step.
    widest = 6 * config.mlp_size * max(config.experts_per_token, 1) + 48 * config.hidden_size
    kept = SPARE_GPU_BYTES + rows * widest + 48 * LOGIT_ROWS * config.vocabulary
    room = max(0, free_bytes - max(kept, withheld)) // bytes_each
    if options.kv_tokens is None and room < min(config.context_length, 1024):
        raise ValueError(
            f"the weights leave {free_bytes / 1e9:.1f} GB of the GPU, room for {room} tokens of KV; "
            "lower step_tokens, raise tp, or set kv_tokens" + _within_share(options)
        )
    if (options.kv_tokens or 0) > room:
        raise ValueError(
            f"kv_tokens={options.kv_tokens} does not fit: the GPU has room for {room}; "
            "lower kv_tokens or step_tokens, or raise tp" + _within_share(options)
        )
    return options.kv_tokens or room


def _within_share(options: EngineOptions) -> str:
    share = options.mem_fraction_static
    return "" if share is None else f" (with mem_fraction_static={share})"


def room_beside_weights(model: OpenedModel, kernels: Kernels, stored: torch.dtype, ranks: int) -> int:
    """Refuses weights that do not fit, before the system would end the process without a word."""
    config, is_cpu = model.config, kernels.device == CPU
    table, each = config.vocabulary * config.hidden_size, kernels.weight_bytes(stored)
    needed = int(config.parameters * each)
    if kernels.quantization == "none":  # The embedding then stays as it is stored, beside any tied head.
        needed += int(table * (stored.itemsize - each * (not config.tied_embeddings)))
    elif each < 1:  # The embedding and the head keep a byte a weight.
        needed += int(table * (1 - each) * (2 - config.tied_embeddings))
    needed = needed + ranks * SPARE_CPU_BYTES if is_cpu else needed // ranks
    if needed > (present := available_bytes(kernels.device)):
        has = f"this machine has {present / 1e9:.1f} GB for this process"
        if not is_cpu:
            has = f"the GPU has {present / 1e9:.0f} GB free; raise tp, which is {ranks}"
        raise ValueError(f"the weights of {model.checkpoint.name!r} need {needed / 1e9:.1f} GB, and {has}")
    return present - needed
