"""The tensors of the KV pool and of the host tier behind it, and the copies between their slots."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sglang_repro.inputs.devices import CPU
from sglang_repro.runtime.kernels.memory import allocate, upload
from sglang_repro.runtime.models.model import Model
from sglang_repro.runtime.models.splice import move_kv
from sglang_repro.runtime.scheduling.schedule_batch import Move


class KvPool:
    def __init__(self, model: Model, kv_tokens: int, host_kv_tokens: int) -> None:
        self._model, self._device = model, model.ops.device
        self.layers = self._allocate("kv_tokens", kv_tokens, self._device)
        """Each in the shape that its layer's cache asks for."""
        self._host = self._allocate("host_kv_tokens", host_kv_tokens, CPU) if host_kv_tokens else []

    def move(self, moves: Sequence[Move]) -> None:
        """A layer at a time, so that a long prefix needs little room in between. A copy to the host waits
        for the device.
        """
        for move in moves:
            if move.kind == "within_pool":
                source, target = (
                    upload(np.array(one, np.int64), self._device) for one in (move.source, move.target)
                )
                move_kv(self._model, self.layers, source, target, move.shift)
            elif move.kind == "to_host":
                _copy(self.layers, move.source, self._host, move.target)
            else:
                _copy(self._host, move.source, self.layers, move.target)

    def _allocate(self, setting: str, tokens: int, device: torch.device) -> list[Tensor]:
        model, dtype = self._model, self._model.ops.dtype
        caches = model.shard.caches(model.config)
        sizes = [tokens * cache.numbers_per_token for cache in caches]
        try:
            layers = allocate(sum(sizes), dtype, device).split(sizes)
        except (RuntimeError, MemoryError) as error:
            size = sum(sizes) * dtype.itemsize / 2**30
            raise ValueError(f"{setting}={tokens} needs {size:.1f} GiB, which is not available") from error
        return [layer.view(cache.pool_shape(tokens)) for layer, cache in zip(layers, caches, strict=True)]


def _copy(source: list[Tensor], slots: Sequence[int], target: list[Tensor], new_slots: Sequence[int]) -> None:
    reads, writes = (
        upload(np.array(slots, np.int64), source[0].device),
        upload(np.array(new_slots, np.int64), target[0].device),
    )
    for read, written in zip(source, target, strict=True):
        written.index_copy_(2, writes, read.index_select(2, reads).to(written.device))
