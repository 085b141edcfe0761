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
from sglang_repro.runtime.kernels.gpu.experts import blocks_for, expert_products, sort_choices
from sglang_repro.runtime.kernels.gpu.recurrence import apply_delta_rule, convolve
from sglang_repro.runtime.kernels.gpu.residual import PendingSum
from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.kernels.operands import (
    PLAIN_SCORING,
    DeltaRule,
    Experts,
    Heads,
    Matrix,
    Norm,
    PagedCache,
    RecurrentCache,
    Rope,
    Scoring,
)
from sglang_repro.runtime.kernels.reference import HASH_FACTORS, Kernels

BLOCK, HEAD_BLOCK = 1024, 8
# The shared memory of an A100's multiprocessor. An H100 has more, and an A10G or an L40S 100 KiB.
ROOMY_BYTES = 164 * 1024
CONVOLVED_ROWS, CONVOLVED_COLUMNS, STATE_COLUMNS = 16, 128, 8


class GpuKernels(Kernels, ABC):
    def __init__(self, heads: Heads, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.heads = heads
        self._head_shape = {"SIZE": heads.size, "PADDED": max(16, next_power_of_2(heads.size))}
        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        self._is_roomy = gpu is not None and gpu.shared_memory_per_multiprocessor >= ROOMY_BYTES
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
        if not allowed:
            return
        rows, vocabulary = logits.shape
        bits = np.full((rows, width := cdiv(vocabulary, 8)), 0xFF, np.uint8)
        for row, mask in allowed.items():
            bits[row] = np.frombuffer(mask[:width].ljust(width, b"\0"), np.uint8)
        on_device = upload(bits, self.device)
        rowwise.mask_tokens[rows, cdiv(vocabulary, BLOCK)](logits, on_device, vocabulary, width, BLOCK)

    def hashes(self, keys: NDArray[np.uint32], count: int) -> Tensor:
        y = torch.empty(len(keys), count, device=self.device)
        on_device = upload(keys.view(np.int32), self.device)
        rowwise.hash_numbers[len(y), cdiv(count, BLOCK)](on_device, y, count, *HASH_FACTORS, BLOCK)
        return y

    def experts(self, x: Tensor, weights: Experts) -> Tensor:
        """Each row's choices are sorted by expert on the device, so the host waits for nothing."""
        chosen, shares = self.route(x, weights)
        count, total = len(weights.down), chosen.numel()
        choices, bounds = chosen.new_empty(total), chosen.new_empty(count + 1, dtype=torch.int32)
        sort_choices[(count + 1,)](chosen.contiguous(), choices, bounds, total, BLOCK)
        rows, columns, depth_bytes, warps = blocks_for(total / count, is_roomy=self._is_roomy)

        def products(x: Tensor, layers: list[Any], per_row: int) -> Tensor:
            if (addresses := self._weight_addresses.get(layers[0])) is None:
                addresses = torch.tensor([layer.weight.data_ptr() for layer in layers], device=self.device)
                self._weight_addresses[layers[0]] = addresses
            outputs, inputs = layers[0].weight.shape
            y = x.new_empty(total, outputs)
            expert_products[cdiv(outputs, columns), min(total, count + total // rows)](
                *(x, addresses, y, choices, bounds, count, next_power_of_2(count), per_row, outputs, inputs),
                *(rows, columns, depth_bytes // x.itemsize),
                num_warps=warps,
                num_stages=3,
            )
            return y

        inner = products(x.to(self.dtype).contiguous(), weights.gate_up, weights.per_token)
        each = products(self.silu_and_mul(inner), weights.down, 1)
        return (shares[:, None].to(each.dtype) @ each.view(*shares.shape, -1))[:, 0]

    def causal_conv(self, x: Tensor, taps: Tensor, cache: RecurrentCache) -> Tensor:
        y, width = x.new_empty(x.shape, dtype=torch.float32), x.shape[1]
        for runs in cache.plan.state_waves:
            convolve[len(runs), cdiv(width, CONVOLVED_COLUMNS)](
                *(x.contiguous(), taps.contiguous(), cache.states[0], runs, y, width, len(taps)),
                *(max(CONVOLVED_ROWS, next_power_of_2(len(taps))), CONVOLVED_COLUMNS),
            )
        return y

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: RecurrentCache) -> Tensor:
        _, heads, key_size, value_size = cache.states[1].shape
        qkv, gates = qkv.float().contiguous(), gates.contiguous()
        y = qkv.new_empty(len(qkv), heads, value_size)
        for runs in cache.plan.state_waves:
            apply_delta_rule[len(runs), heads, cdiv(value_size, STATE_COLUMNS)](
                *(qkv, gates, rule.rates, rule.biases, cache.states[1], runs, y, rule.key_heads, heads),
                *(key_size, value_size, next_power_of_2(key_size), STATE_COLUMNS),
                num_warps=1,
            )
        return y

    def _dense_rows(self, x: Tensor) -> Tensor:
        """Rows may lie apart, as those of q, k and v do in their one product."""
        return (x if x[0].is_contiguous() else x.contiguous()).to(self.dtype)
