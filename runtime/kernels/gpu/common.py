"""The operations on a GPU, but for attention itself. Dense products are cuBLAS's; the rest is Triton."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from sglang_repro.runtime.kernels.gpu import rowwise
from sglang_repro.runtime.kernels.gpu.experts import expert_products
from sglang_repro.runtime.kernels.gpu.residual import PendingSum
from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.kernels.operands import (
    PLAIN_SCORING,
    Experts,
    Heads,
    Matrix,
    Norm,
    PagedCache,
    Rope,
    Scoring,
)
from sglang_repro.runtime.kernels.reference import HASH_FACTORS, Kernels

BLOCK, HEAD_BLOCK = 1024, 8
# An expert's product by its rows: those of a block, its columns, the bytes of its depth, warps and stages.
FEW_ROWS, MANY_ROWS = (16, 64, 256, 4, 3), (64, 128, 128, 4, 3)


class GpuKernels(Kernels, ABC):
    def __init__(self, heads: Heads, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.heads = heads
        self._head_shape = {"SIZE": heads.size, "PADDED": max(16, next_power_of_2(heads.size))}
        self._weight_addresses: dict[Matrix, Tensor] = {}
        """Of a layer's experts, by the first of them."""

    @abstractmethod
    def attend(self, q: Tensor, cache: PagedCache, scoring: Scoring) -> Tensor:
        """The pool has every key and value by now."""

    def add_residual(self, x: Tensor, y: Tensor) -> Tensor:
        return PendingSum.of(x.contiguous(), y.contiguous())

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        added = sums = None
        if isinstance(x, PendingSum) and x.terms:
            sums, terms, x.terms = x.result, x.terms, None
            x, added = terms
        y, padded = x.new_empty(x.shape, dtype=self.dtype), next_power_of_2(width := x.shape[-1])
        rowwise.normalise[(y.numel() // width,)](
            *(x.contiguous(), added, sums, norm.gain, y, norm.epsilon, width, padded),
            num_warps=min(max(padded // 512, 1), 16),
        )
        return y

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        y = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        rowwise.activate[len(y), cdiv(y.shape[1], BLOCK)](gate_up.contiguous(), y, y.shape[1], BLOCK)
        return y

    def rope(self, q: Tensor, k: Tensor, rope: Rope, positions: Tensor) -> tuple[Tensor, Tensor]:
        if 2 * len(rope.frequencies) < self.heads.size:
            return super().rope(q, k, rope, positions)
        (q, k), (query, kv, size) = map(self._dense_rows, (q, k)), self.heads
        y = q.new_empty(len(q), query + kv, size)
        rowwise.rotate[len(y), cdiv(query + kv, HEAD_BLOCK)](
            *(q, k, y, positions, rope.frequencies, rope.gain, q.stride(0), k.stride(0), query, kv),
            HEAD_BLOCK=HEAD_BLOCK,
            **self._head_shape,
        )
        return y[:, :query], y[:, query:]

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: PagedCache, scoring: Scoring = PLAIN_SCORING
    ) -> Tensor:
        (q, k, v), pool, kv = map(self._dense_rows, (q, k, v)), cache.pool, self.heads.kv
        rowwise.store_kv[len(k), cdiv(kv, HEAD_BLOCK)](
            *(k, v, pool, cache.places, cache.plan.write_slots, pool.shape[2], k.stride(0), v.stride(0), kv),
            HEAD_BLOCK=HEAD_BLOCK,
            **self._head_shape,
        )
        return self.attend(q, cache, scoring)

    def mask(self, logits: Tensor, allowed: Mapping[int, bytes]) -> None:
        if allowed:
            (rows, vocabulary), bits = logits.shape, self._mask_bytes(logits, allowed)
            rowwise.mask_tokens[rows, cdiv(vocabulary, BLOCK)](logits, bits, vocabulary, bits.shape[1], BLOCK)

    def hashes(self, keys: NDArray[np.uint32], count: int) -> Tensor:
        y, on_device = (
            torch.empty(len(keys), count, device=self.device),
            upload(keys.view(np.int32), self.device),
        )
        rowwise.hash_numbers[len(y), cdiv(count, BLOCK)](on_device, y, count, *HASH_FACTORS, BLOCK)
        return y

    def experts(self, x: Tensor, weights: Experts) -> Tensor:
        """Each row's choices are sorted by expert on the device, so the host waits for nothing."""
        chosen, shares = self.route(x, weights)
        experts, choices = chosen.flatten().sort()
        numbers = torch.arange(len(weights.down) + 1, device=self.device)
        bounds = torch.searchsorted(experts, numbers, out_int32=True)
        count = len(weights.down)
        rows, columns, depth, warps, stages = FEW_ROWS if len(choices) <= 16 * count else MANY_ROWS

        def products(x: Tensor, layers: list[Any], per_row: int) -> Tensor:
            if (addresses := self._weight_addresses.get(layers[0])) is None:
                addresses = torch.tensor([layer.weight.data_ptr() for layer in layers], device=self.device)
                self._weight_addresses[layers[0]] = addresses
            outputs, inputs = layers[0].weight.shape
            y = x.new_empty(len(choices), outputs)
            expert_products[cdiv(outputs, columns), min(len(choices), count + len(choices) // rows)](
                *(x, addresses, y, choices, bounds, count, next_power_of_2(count), per_row, outputs, inputs),
                *(rows, columns, depth // x.itemsize),
                num_warps=warps,
                num_stages=stages,
            )
            return y

        inner = products(x.to(self.dtype).contiguous(), weights.gate_up, weights.per_token)
        each = products(self.silu_and_mul(inner), weights.down, 1)
        return (each.view(*shares.shape, -1) * shares[:, :, None]).sum(dim=1)

    def _dense_rows(self, x: Tensor) -> Tensor:
        """Rows may lie apart, as those of q, k and v do in their one product."""
        return (x if x[0].is_contiguous() else x.contiguous()).to(self.dtype)

    def _mask_bytes(self, logits: Tensor, allowed: Mapping[int, bytes]) -> Tensor:
        width = cdiv(logits.shape[1], 8)
        bits = np.full((len(logits), width), 0xFF, np.uint8)
        for row, mask in allowed.items():
            bits[row] = np.frombuffer(mask[:width].ljust(width, b"\0"), np.uint8)
        return upload(bits, self.device)
