"""The kernels on the SIMD extension, whose source is in `native/`."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_repro.inputs.devices import CPU, dtype_name
from sglang_repro.runtime.kernels.batch import Batch, StateRows
from sglang_repro.runtime.kernels.formats import FORMATS
from sglang_repro.runtime.kernels.operands import PLAIN_SCORING, Matrix, Norm, PagedCache, Scoring
from sglang_repro.runtime.kernels.reference import Kernels


class Plan(NamedTuple):
    positions: Tensor
    rows: int
    state_runs: Sequence[StateRows]
    native: Any


def runnable_builds() -> list[str]:
    """The builds of the extension that this CPU can run, fastest first; none if it was not compiled."""
    try:
        runnable = _load("portable").runnable_builds()
    except ImportError:
        return []
    return [name for name in runnable if find_spec(f"{__package__}._simd_{name}")]  # Old compilers skip some.


def release_threads() -> None:
    """End the OpenMP workers of the calling thread.

    Each thread has workers of its own. Once there are more than cores, OpenMP sleeps at every barrier where
    it would spin, so the workers left over from loading a model would slow every step of the engine's thread.
    """
    if runnable_builds():
        _load("portable").release_threads()


def use_simd_threads(count: int) -> None:
    """For the calling thread. With Clang, the extension's OpenMP library is not torch's."""
    if portable := sys.modules.get(f"{__package__}._simd_portable"):
        portable.use_threads(count)


def _load(instructions: str) -> ModuleType:
    # torch is loaded by now, so the extension binds to its OpenMP library and the two share their threads.
    return import_module(f"{__package__}._simd_{instructions}")


class SimdMatrix(Matrix):
    """Any format that the extension has a product for."""

    def __init__(self, workspace: Any, native: Any, shape: torch.Size, gated: bool) -> None:
        self.workspace, self.native, self.gated = workspace, native, gated
        self.outputs, self._inputs = shape

    def multiply(self, x: Tensor) -> Tensor:
        y = torch.empty(len(x), self.outputs)
        self.workspace.linear(x.float().contiguous().numpy(), self.native, y.numpy())
        return y

    def __getitem__(self, rows: Tensor) -> Tensor:
        y = torch.empty(len(rows), self._inputs)
        self.workspace.dequantise(self.native, rows.long().numpy(), y.numpy())
        return y


class CpuKernels(Kernels):
    """Activations are float32 between operations, whatever the products and the pool are in.

    These are the operations one by one. `replay/` runs a whole forward pass on the same workspace.
    """

    name = "cpu"

    def __init__(
        self, instructions: str, dtype: torch.dtype = torch.float32, quantization: str = "none"
    ) -> None:
        super().__init__(CPU, dtype, quantization)
        self.instructions, self.native = instructions, _load(instructions)
        self.workspace = self.native.Workspace()
        self._key_step = self.native.key_step(dtype == torch.bfloat16)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, sensitive: bool = False
    ) -> Matrix:
        formats = self.native.Format.__members__
        products = dtype_name(self.dtype) if self.quantization == "none" else self.format_of(sensitive)
        if products not in formats:
            return super().pack(weight, bias, sensitive=sensitive)
        weight = weight.bfloat16() if products == "bfloat16" else weight
        packed = self.workspace.pack(
            weight.contiguous().view(torch.uint8).numpy(),
            formats[dtype_name(weight.dtype)],
            formats[products],
            None if bias is None else bias.float().numpy(),
            gated,
        )
        return SimdMatrix(self.workspace, packed, weight.shape, gated)

    def weight_bytes(self, stored: torch.dtype) -> float:
        """Weights are widened only in registers."""
        return min(FORMATS[self.quantization].bytes_each(one) for one in (stored, self.dtype))

    def plan(self, batch: Batch) -> Plan:
        positions, segments, runs = batch.positions, batch.segments_in_steps(self._key_step), batch.state_runs
        native = self.native.Batch(positions, batch.write_slots, batch.slots.numpy(), segments, runs)
        return Plan(torch.from_numpy(positions), len(positions), runs, native)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        rows = np.ascontiguousarray(x.float().numpy()).reshape(-1, x.shape[-1])
        self.workspace.rms_norm(rows, norm_arrays(norm, centres=False), y := np.empty_like(rows))
        return torch.from_numpy(y.reshape(x.shape))

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: PagedCache, scoring: Scoring = PLAIN_SCORING
    ) -> Tensor:
        qkv, y = torch.cat([q, k, v], dim=1).flatten(1).float(), torch.empty(q.shape).flatten(1)
        own = self.native_cache(cache.pool, cache.window, cache.places, scoring)
        self.workspace.attention(qkv.numpy(), own, cache.plan.native, y.numpy())
        return y

    def native_cache(self, pool: Tensor, window: int, places: Tensor | None, scoring: Scoring) -> Any:
        numbers = (pool.view(torch.int16) if pool.dtype == torch.bfloat16 else pool).numpy()
        own_places, sinks = (None if one is None else one.numpy() for one in (places, scoring.sinks))
        return self.native.PagedCache(numbers, window, own_places, scoring.scale, scoring.soft_cap, sinks)


def norm_arrays(norm: Norm, centres: bool) -> tuple[Any, ...]:
    bias = norm.bias.numpy() if centres and norm.bias is not None else None
    return norm.gain.numpy(), norm.epsilon, bias, centres
