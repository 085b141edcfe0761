"""One kernel interface, and the choice among its implementations."""

from typing import Any

from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.kernels.interface import Kernels
from sglang_repro.runtime.kernels.reference import ReferenceKernels

NOT_BUILT = "the SIMD extension is not built (reinstall with a C++17 compiler and OpenMP)"


def choose_kernels(name: str) -> tuple[Kernels[Any, Any], list[str]]:
    """Return the kernels, and what the user should be told about the choice."""
    if name == "reference":
        return ReferenceKernels(), []
    if name not in ("auto", "cpu"):
        raise ValueError(f"kernels={name} is not implemented; choose auto, cpu or reference")
    if builds := runnable_builds():
        return CpuKernels(builds[0]), []
    if name == "cpu":
        raise ValueError(f"kernels=cpu cannot run: {NOT_BUILT}")
    return ReferenceKernels(), [f"Running on the slow path, in plain PyTorch: {NOT_BUILT}."]
