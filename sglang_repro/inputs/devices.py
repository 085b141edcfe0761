"""Where a model runs, and in which precision."""

import gc

import torch

from sglang_repro.inputs.machine import usable_memory_bytes
from sglang_repro.protocol import require_choice

CPU = torch.device("cpu")
DTYPES = ("auto", "float16", "bfloat16", "float32")
QUANTIZATIONS = ("none", "int8", "int4")


def choose_device(name: str) -> torch.device:
    require_choice("device", name, ("auto", "cpu", "cuda"))
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    if not torch.cuda.is_available():
        raise ValueError(f"device=cuda cannot run: torch {torch.__version__} finds no NVIDIA GPU")
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(
    name: str, device: torch.device, stored: torch.dtype, quantization: str = "none"
) -> torch.dtype:
    """The type of the KV pool and of unquantised products. Sums and the residual stream are float32."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device == CPU:
        is_fast = stored == torch.bfloat16 and cpu_has_bfloat16()
        return torch.bfloat16 if is_fast or quantization != "none" else torch.float32
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if stored == torch.bfloat16 and has_bfloat16 else torch.float16


def cpu_has_bfloat16() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def release_gpu_memory() -> None:
    """Torch keeps dead tensors' memory for this process, and another then finds the GPU full."""
    gc.collect()
    torch.cuda.empty_cache()


def available_bytes(device: torch.device) -> int:
    if device == CPU:
        return usable_memory_bytes()
    release_gpu_memory()
    return torch.cuda.mem_get_info(device)[0]
