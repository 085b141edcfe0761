"""The kernels on the SIMD extension, whose source is in `native/`."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_repro.inputs.devices import CPU, dtype_name
from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.kernels.operands import Linear, Norm, PagedCache, QuantisedTable, Rope, Table
from sglang_repro.runtime.kernels.reference import Kernels

Forward = Callable[..., Tensor]
"""As `Model.forward`. The fused one also takes `adapters`, the number of each row's."""


class Plan(NamedTuple):
    positions: Tensor
    native: Any


class FusedLayer(NamedTuple):
    """The decoder layer that the extension can run by itself. `models/fusion.py` has its equations."""

    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    window: int


class EncoderLayer(NamedTuple):
    """A vision encoder's layer: attention and then an MLP, each after a LayerNorm, and added to its input."""

    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    has_quick_gelu: bool
    """CLIP's. Otherwise it is GELU in its tanh form."""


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


def _load(instructions: str) -> ModuleType:
    # torch is loaded by now, so the extension binds to its OpenMP library and the two share their threads.
    return import_module(f"{__package__}._simd_{instructions}")


class CpuKernels(Kernels):
    """Activations are float32 between operations, whatever the products and the pool are in."""

    name = "cpu"

    def __init__(
        self, instructions: str, dtype: torch.dtype = torch.float32, quantization: str = "none"
    ) -> None:
        super().__init__(CPU, dtype)
        self.instructions, self.quantization = instructions, quantization
        self._native = _load(instructions)
        self._workspace = self._native.Workspace(torch.get_num_threads())

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Linear:
        products = dtype_name(self.dtype) if self.quantization == "none" else self.quantization
        weight = weight.bfloat16() if products == "bfloat16" else weight
        return self._workspace.pack(
            weight.contiguous().view(torch.uint8).numpy(),
            self._native.Format[dtype_name(weight.dtype)],
            self._native.Format[products],
            None if bias is None else bias.float().numpy(),
            gated,
        )

    def attach(self, layer: Linear, adapter: int, down: Tensor, up: Tensor) -> None:
        """In the fused layers, this adapter's rows add `up @ down` to the matrix, in float32."""
        self._workspace.attach(layer, adapter, down.contiguous().numpy(), up.contiguous().numpy())

    def pack_table(self, weight: Tensor) -> Table:
        if self.quantization == "none":
            return super().pack_table(weight)
        layer = self.pack(weight)
        return QuantisedTable(layer, partial(self._dequantise, layer))

    def _dequantise(self, layer: Linear, rows: Tensor) -> Tensor:
        y = torch.empty(len(rows), layer.inputs)
        self._workspace.dequantise(layer, rows.long().numpy(), y.numpy())
        return y

    def plan(self, batch: Batch) -> Plan:
        native = self._native.Batch(batch.positions, batch.write_slots, batch.slots.numpy(), batch.segments)
        return Plan(torch.from_numpy(batch.positions), native)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        y = torch.empty(len(x), layer.outputs)
        self._workspace.linear(x.float().contiguous().numpy(), layer, y.numpy())
        return y

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        rows = np.ascontiguousarray(x.float().numpy()).reshape(-1, x.shape[-1])
        self._workspace.rms_norm(rows, _as_native(norm), y := np.empty_like(rows))
        return torch.from_numpy(y.reshape(x.shape))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: PagedCache) -> Tensor:
        qkv, y = torch.cat([q, k, v], dim=1).flatten(1), torch.empty(q.shape).flatten(1)
        self._workspace.attention(
            qkv.numpy(), _as_array(cache.pool), cache.plan.native, cache.window, y.numpy()
        )
        return y

    def fuse(self, layers: Sequence[FusedLayer], rope: Rope) -> Forward:
        """Every return to Python costs time, and may have to wait for a program's thread to yield the GIL."""
        native = [self._native.Layer(*map(_as_native, layer)) for layer in layers]
        last: list[Any] = [None, []]  # A runner has one pool, and converting it anew would take 3% of a step.

        def forward(x: Tensor, plan: Plan, pool: list[Tensor], wanted_rows: Tensor, **lora: Any) -> Tensor:
            if pool is not last[0]:
                last[:] = pool, list(map(_as_array, pool))
            y, arrays = x.new_empty(len(wanted_rows), x.shape[1]), last[1]
            cos, sin = (table.numpy() for table in rope.cos_and_sin(plan.positions))
            self._workspace.layers(
                x.numpy(), native, arrays, plan.native, cos, sin, wanted_rows.numpy(), y.numpy(), **lora
            )
            return y

        return forward

    def add_encoder_layer(self, x: Tensor, layer: EncoderLayer, pool: Tensor, plan: Plan) -> None:
        self._workspace.encoder_layer(x.numpy(), _as_array(pool), plan.native, *map(_as_native, layer))


def _as_array(pool: Tensor) -> Any:
    return (pool.view(torch.int16) if pool.dtype == torch.bfloat16 else pool).numpy()


def _as_native(part: Any) -> Any:
    if not isinstance(part, Norm):
        return part
    return part.gain.numpy(), part.epsilon, *([] if part.bias is None else [part.bias.numpy()])
