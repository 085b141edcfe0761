"""A layer on a GPU, but for attention itself. Dense products are cuBLAS's; the rest is Triton."""

from abc import abstractmethod
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from sglang_repro.runtime.kernels.gpu import rowwise
from sglang_repro.runtime.kernels.gpu.plan import Rows
from sglang_repro.runtime.kernels.interface import (
    AttentionWeights,
    ExpertWeights,
    Heads,
    Kernels,
    MlpWeights,
    Norm,
)
from sglang_repro.runtime.kernels.reference import Layer

Plan = TypeVar("Plan", bound=Rows)

BLOCK, HEAD_BLOCK, EXPERT_BLOCK = 1024, 8, 64


class GpuKernels(Kernels[Layer, Plan]):
    instructions: str | None = None

    def __init__(self, heads: Heads, device: torch.device, dtype: torch.dtype) -> None:
        self.heads, self.device, self.dtype = heads, device, dtype
        self._head_shape = {
            "HEADS": heads.query,
            "SIZE": heads.size,
            "PADDED": max(16, next_power_of_2(heads.size)),
        }

    @abstractmethod
    def attend(self, qkv: Tensor, pool: Tensor, window: int, plan: Plan) -> Tensor:
        """`qkv` has the rotated queries, and the pool has every key and value."""

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Layer:
        return Layer.on(self.device, self.dtype, weight.contiguous(), bias, gated)

    def linear(self, x: Tensor, layer: Layer, norm: Norm | None = None) -> Tensor:
        y = F.linear(
            x.to(self.dtype) if norm is None else self._normalised(x, norm), layer.weight, layer.bias
        )
        return self._activated(y) if layer.gated else y

    def attention(self, x: Tensor, weights: AttentionWeights[Layer], pool: Tensor, plan: Plan) -> Tensor:
        qkv = self.linear(x, weights.qkv, weights.norm)
        rowwise.rotate_and_store[len(x), cdiv(self.heads.query + 2 * self.heads.kv, HEAD_BLOCK)](
            qkv,
            pool,
            plan.cos,
            plan.sin,
            plan.write_slots,
            *((norm or weights.norm).gain for norm in (weights.query_norm, weights.key_norm)),
            weights.norm.epsilon,
            pool.shape[2],
            KV_HEADS=self.heads.kv,
            HEAD_BLOCK=HEAD_BLOCK,
            HAS_NORMS=weights.query_norm is not None,
            **self._head_shape,
        )
        return self.linear(self.attend(qkv, pool, weights.window, plan), weights.out)

    def mlp(self, x: Tensor, weights: MlpWeights[Layer]) -> Tensor:
        return self.linear(self.linear(x, weights.gate_up, weights.norm), weights.down)

    def mask(self, logits: Tensor, allowed: Tensor) -> None:
        rows, vocabulary = logits.shape
        rowwise.mask_tokens[rows, cdiv(vocabulary, BLOCK)](
            logits, allowed, vocabulary, allowed.shape[1], BLOCK
        )

    def experts(self, x: Tensor, weights: ExpertWeights[Layer]) -> Tensor:
        """Each row's choices are sorted by expert on the device, so the host waits for nothing."""
        chosen, shares = self.route(x, weights)
        experts, choices = chosen.flatten().sort()
        numbers = torch.arange(len(weights.experts) + 1, device=self.device)
        bounds = torch.searchsorted(experts, numbers, out_int32=True)
        rows = 16 if len(choices) <= 16 * len(weights.experts) else 64

        def products(x: Tensor, layers: list[Layer], per_row: int) -> Tensor:
            outputs, inputs = layers[0].weight.shape
            y = x.new_empty(len(choices), outputs)
            grid = cdiv(outputs, EXPERT_BLOCK), max(1, cdiv(len(choices), rows * len(layers)))
            for number, layer in enumerate(layers):
                rowwise.expert_product[grid](
                    x, layer.weight, y, choices, bounds, number, per_row, outputs, inputs, rows, EXPERT_BLOCK
                )
            return y

        normalised = self._normalised(x, weights.experts[0].norm)
        inner = products(normalised, [expert.gate_up for expert in weights.experts], weights.per_token)
        each = products(self._activated(inner), [expert.down for expert in weights.experts], 1)
        return (each.view(*shares.shape, -1) * shares[:, :, None]).sum(dim=1)

    def _normalised(self, x: Tensor, norm: Norm) -> Tensor:
        y, width = torch.empty_like(x, dtype=self.dtype), x.shape[1]
        rowwise.normalise[(len(x),)](x, norm.gain, y, norm.epsilon, width, next_power_of_2(width))
        return y

    def _activated(self, gate_up: Tensor) -> Tensor:
        y = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        rowwise.activate[len(y), cdiv(y.shape[1], BLOCK)](gate_up, y, y.shape[1], BLOCK)
        return y
