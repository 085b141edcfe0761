"""The kernels in plain PyTorch: the definition that the fast ones are tested against."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_repro.runtime.devices import CPU, upload
from sglang_repro.runtime.kernels.batch import NO_WRITE, Batch, Segment
from sglang_repro.runtime.kernels.interface import AttentionWeights, Kernels, MlpWeights, Norm


@dataclass(frozen=True)
class Layer:
    weight: Tensor
    bias: Tensor | None
    gated: bool

    @classmethod
    def on(
        cls, device: torch.device, dtype: torch.dtype, weight: Tensor, bias: Tensor | None, gated: bool
    ) -> "Layer":
        return cls(weight.to(device).to(dtype), None if bias is None else bias.to(device, dtype), gated)


@dataclass(frozen=True)
class Plan:
    spans: list[Segment]
    positions: Tensor
    slots: Tensor
    new_rows: Tensor
    new_slots: Tensor
    cos: Tensor
    sin: Tensor


class ReferenceKernels(Kernels[Layer, Plan]):
    name = "reference"
    instructions: str | None = None

    def __init__(self, device: torch.device = CPU, dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = device, dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Layer:
        return Layer.on(self.device, self.dtype, weight, bias, gated)

    def plan(self, batch: Batch, cos: Tensor, sin: Tensor) -> Plan:
        (new,) = (batch.write_slots != NO_WRITE).nonzero()
        indices = (batch.positions, batch.slots, new, batch.write_slots[new])
        positions, slots, new_rows, new_slots = (upload(array, self.device) for array in indices)
        return Plan(batch.spans, positions, slots, new_rows, new_slots, cos[:, None], sin[:, None])

    def linear(self, x: Tensor, layer: Layer, norm: Norm | None = None) -> Tensor:
        y = F.linear(_normalise(x, norm).to(self.dtype), layer.weight, layer.bias)
        if layer.gated:
            gate, up = y.chunk(2, dim=-1)
            return F.silu(gate) * up
        return y

    def attention(self, x: Tensor, weights: AttentionWeights[Layer], pool: Tensor, plan: Plan) -> Tensor:
        _, kv_heads, _, head_size = pool.shape
        heads = self.linear(x, weights.qkv, weights.norm).unflatten(1, (-1, head_size))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        q = _rotate(_normalise(q, weights.query_norm), plan).to(self.dtype)
        k = _rotate(_normalise(k, weights.key_norm), plan).to(self.dtype)
        pool[:, :, plan.new_slots] = torch.stack([k, v])[:, plan.new_rows].transpose(1, 2)

        attended = torch.empty_like(q)
        for span in plan.spans:
            rows = slice(span.row_begin, span.row_end)
            keys, values = pool[:, None, :, plan.slots[span.slots_at : span.slots_at + span.key_end]]
            distance = plan.positions[rows, None] - torch.arange(span.key_end, device=self.device)
            visible = (distance >= 0) & (distance < weights.window)
            queries = q[None, rows].transpose(1, 2)
            result = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
            attended[rows] = result[0].transpose(0, 1)
        return self.linear(attended.flatten(1), weights.out)

    def mlp(self, x: Tensor, weights: MlpWeights[Layer]) -> Tensor:
        return self.linear(self.linear(x, weights.gate_up, weights.norm), weights.down)


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    x = x.float()
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.epsilon) * norm.gain


def _rotate(x: Tensor, plan: Plan) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * plan.cos - b * plan.sin, b * plan.cos + a * plan.sin], dim=-1)
