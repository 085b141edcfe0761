"""The kernels on the SIMD extension, whose source is in `native/`."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.kernels.interface import AllLayers, AttentionWeights, Kernels, MlpWeights, Norm


def runnable_builds() -> list[str]:
    """The builds of the extension that this CPU can run, fastest first; none if it was not compiled."""
    try:
        return list(_load("portable").runnable_builds())
    except ImportError:
        return []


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


class CpuKernels(Kernels[Any, Any]):
    name = "cpu"
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, instructions: str) -> None:
        self.instructions: str | None = instructions
        self._native = _load(instructions)
        self._workspace = self._native.Workspace(torch.get_num_threads())

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Any:
        return self._workspace.pack(
            weight.contiguous().view(torch.uint8).numpy(),
            self._native.Format[str(weight.dtype).removeprefix("torch.")],
            None if bias is None else bias.float().numpy(),
            gated,
        )

    def plan(self, batch: Batch, cos: Tensor, sin: Tensor) -> Any:
        segments = np.array(batch.segments, dtype=np.int32)
        return self._native.Batch(
            batch.positions, batch.write_slots, batch.slots, segments, cos.numpy(), sin.numpy()
        )

    def linear(self, x: Tensor, layer: Any, norm: Norm | None = None) -> Tensor:
        y = x.new_empty(len(x), layer.outputs)
        self._workspace.linear(x.numpy(), _gain(norm), norm.epsilon if norm else 0.0, layer, y.numpy())
        return y

    def attention(self, x: Tensor, weights: AttentionWeights[Any], pool: Tensor, plan: Any) -> Tensor:
        y = x.new_empty(x.shape)
        self._workspace.attention(x.numpy(), self._attention(weights), pool.numpy(), plan, y.numpy())
        return y

    def mlp(self, x: Tensor, weights: MlpWeights[Any]) -> Tensor:
        y = x.new_empty(x.shape)
        self._workspace.mlp(x.numpy(), self._mlp(weights), y.numpy())
        return y

    def fuse(self, layers: Sequence[tuple[AttentionWeights[Any], MlpWeights[Any]]]) -> AllLayers[Any]:
        """Every return to Python costs time, and may have to wait for a program's thread to yield the GIL."""
        attentions = [self._attention(attention) for attention, _ in layers]
        mlps = [self._mlp(mlp) for _, mlp in layers]

        def run(x: Tensor, plan: Any, pool: list[Tensor], wanted_rows: Tensor) -> Tensor:
            y, arrays = x.new_empty(len(wanted_rows), x.shape[1]), [layer.numpy() for layer in pool]
            self._workspace.layers(x.numpy(), attentions, mlps, arrays, plan, wanted_rows.numpy(), y.numpy())
            return y

        return run

    def _attention(self, weights: AttentionWeights[Any]) -> Any:
        gains = map(_gain, (weights.norm, weights.query_norm, weights.key_norm))
        return self._native.Attention(*gains, weights.norm.epsilon, weights.qkv, weights.out, weights.window)

    def _mlp(self, weights: MlpWeights[Any]) -> Any:
        return self._native.Mlp(_gain(weights.norm), weights.norm.epsilon, weights.gate_up, weights.down)


def _gain(norm: Norm | None) -> NDArray[np.float32] | None:
    return None if norm is None else norm.gain.numpy()
