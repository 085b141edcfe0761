"""The kernels in plain PyTorch: the definition that the fast ones are tested against."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_repro.runtime.kernels.batch import NO_WRITE, Batch
from sglang_repro.runtime.kernels.interface import AttentionWeights, MlpWeights, Norm


@dataclass(frozen=True)
class Layer:
    weight: Tensor
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class Plan:
    batch: Batch
    cos: Tensor
    sin: Tensor


class ReferenceKernels:
    name = "reference"
    instructions: str | None = None

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Layer:
        return Layer(weight.float(), None if bias is None else bias.float(), gated)

    def plan(self, batch: Batch, cos: Tensor, sin: Tensor) -> Plan:
        return Plan(batch, cos[:, None], sin[:, None])

    def linear(self, x: Tensor, layer: Layer, norm: Norm | None = None) -> Tensor:
        y = F.linear(_normalise(x, norm), layer.weight, layer.bias)
        if layer.gated:
            gate, up = y.chunk(2, dim=-1)
            return F.silu(gate) * up
        return y

    def attention(self, x: Tensor, weights: AttentionWeights[Layer], pool: Tensor, plan: Plan) -> Tensor:
        _, kv_heads, _, head_size = pool.shape
        heads = self.linear(x, weights.qkv, weights.norm).unflatten(1, (-1, head_size))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        q = _rotate(_normalise(q, weights.query_norm), plan)
        k = _rotate(_normalise(k, weights.key_norm), plan)

        write_slots = torch.from_numpy(plan.batch.write_slots)
        new = write_slots != NO_WRITE
        pool[:, :, write_slots[new]] = torch.stack([k[new], v[new]]).transpose(1, 2)

        attended = torch.empty_like(q)
        for span in plan.batch.spans:
            rows = slice(span.row_begin, span.row_end)
            slots = torch.from_numpy(plan.batch.slots[span.slots_at : span.slots_at + span.key_end])
            keys, values = pool[:, None, :, slots]
            distance = torch.from_numpy(plan.batch.positions[rows])[:, None] - torch.arange(span.key_end)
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
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.epsilon) * norm.gain


def _rotate(x: Tensor, plan: Plan) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * plan.cos - b * plan.sin, b * plan.cos + a * plan.sin], dim=-1)
