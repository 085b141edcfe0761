"""The operations in plain PyTorch. This is their definition: faster kernels override them, and test equal."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from sglang_repro.inputs.devices import CPU
from sglang_repro.runtime.kernels.batch import NO_WRITE, Batch, Segment
from sglang_repro.runtime.kernels.formats import FORMATS
from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.kernels.operands import (
    PLAIN_SCORING,
    Experts,
    Gelu,
    Heads,
    Matrix,
    Norm,
    PagedCache,
    Rope,
    Scoring,
    Table,
)

# Odd, so that multiplying by one loses no bit.
HASH_FACTORS = (0x21F0AAAD, 0x735A2D97)


class Plan(NamedTuple):
    spans: list[Segment]
    slots: Tensor
    positions: Tensor
    new_rows: Tensor
    new_slots: Tensor


class Kernels:
    """Activations have a row for each token of the batch. Products and the KV pool are in `dtype`."""

    name = "reference"
    instructions: str | None = None

    def __init__(
        self, device: torch.device = CPU, dtype: torch.dtype = torch.float32, quantization: str = "none"
    ) -> None:
        self.device, self.dtype, self.quantization = device, dtype, quantization

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Lay out [outputs, inputs] once. `gated` hints that `silu_and_mul` will follow."""
        return FORMATS[self.quantization](weight.to(self.device), bias, self.dtype)

    def pack_table(self, weight: Tensor) -> Table:
        """An embedding, to be indexed by tokens."""
        return weight.to(self.device, copy=True) if self.quantization == "none" else self.pack(weight)

    def weight_bytes(self, stored: torch.dtype) -> float:
        """Of each number of a packed matrix."""
        return FORMATS[self.quantization].bytes_each(self.dtype)

    def plan(self, batch: Batch) -> Any:
        """Prepare the indices that all layers of a step share."""
        (new,) = (batch.write_slots != NO_WRITE).nonzero()
        indices = (batch.positions, new, batch.write_slots[new])
        return Plan(batch.spans, batch.slots, *(upload(array, self.device) for array in indices))

    def linear(self, x: Tensor, layer: Matrix) -> Tensor:
        return layer.multiply(x)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        x = x.float()
        return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.epsilon) * norm.gain

    def layer_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.layer_norm(x.float(), norm.gain.shape, norm.gain, norm.bias, norm.epsilon)

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def gelu(self, x: Tensor, form: Gelu = "tanh") -> Tensor:
        """`erf` is the exact one, `tanh` GPT-2's approximation, and `quick` CLIP's."""
        if form == "quick":
            return x * torch.sigmoid(1.702 * x)
        return F.gelu(x, approximate="none" if form == "erf" else form)

    def split_heads(self, qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [row, head, head size]."""
        return tuple(qkv.unflatten(1, (-1, heads.size)).split([heads.query, heads.kv, heads.kv], dim=1))

    def rope(self, q: Tensor, k: Tensor, rope: Rope, positions: Tensor) -> tuple[Tensor, Tensor]:
        return rope.rotated(q, positions), rope.rotated(k, positions)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: PagedCache, scoring: Scoring = PLAIN_SCORING
    ) -> Tensor:
        """Causal and paged. Gives each row's heads side by side.

        Every row's key and value is written before any row attends: a request may read a prefix that
        another one computes in the same step.
        """
        pool, plan, window, _, places = cache

        def placed(slots: Tensor) -> Tensor:
            return slots if places is None else places[slots]

        pool[:, :, placed(plan.new_slots)] = torch.stack([k, v])[:, plan.new_rows].transpose(1, 2).to(pool)
        attended = pool.new_empty(q.shape)
        for span in plan.spans:
            rows = slice(span.row_begin, span.row_end)
            first = max(0, span.key_end - (span.row_end - span.row_begin) + 1 - window)
            keys, values = pool[:, None, :, placed(plan.slots[span.slots_at :][first : span.key_end])]
            distance = plan.positions[rows, None] - torch.arange(first, span.key_end, device=self.device)
            visible = (distance >= 0) & (distance < window)
            queries = q[None, rows].transpose(1, 2).to(pool)
            attended[rows] = _attend(queries, keys, values, visible, scoring)[0].transpose(0, 1)
        return attended.flatten(1)

    def route(self, x: Tensor, weights: Experts) -> tuple[Tensor, Tensor]:
        """For each row, its experts and the share of each."""
        scores, chosen = self.linear(x, weights.router).topk(weights.per_token)
        return chosen, scores.float().softmax(dim=1)

    def experts(self, x: Tensor, weights: Experts) -> Tensor:
        chosen, shares = self.route(x, weights)
        y = x.new_zeros(x.shape, dtype=torch.float32)
        for number in chosen.unique().tolist():
            rows, rank = (chosen == number).nonzero(as_tuple=True)
            inner = self.silu_and_mul(self.linear(x[rows], weights.gate_up[number]))
            y.index_add_(0, rows, self.linear(inner, weights.down[number]) * shares[rows, rank, None])
        return y

    def mask(self, logits: Tensor, allowed: Mapping[int, bytes]) -> None:
        """Bar tokens of these rows in place. A mask has a bit for each token, lowest first."""
        for row, mask in allowed.items():
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=logits.shape[1], bitorder="little")
            logits[row].masked_fill_(upload(bits == 0, self.device), -torch.inf)

    def hashes(self, keys: NDArray[np.uint32], count: int) -> Tensor:
        """For each row of two keys, a hash of each number below `count`, as a float from 0 to 2**32."""
        x = np.arange(count, dtype=np.uint32)
        for key in keys.T:
            x = x ^ key[:, None]
            for factor in HASH_FACTORS:
                x ^= x >> 16
                x *= factor
            x ^= x >> 16
        return upload(x.astype(np.float32), self.device)

    def argmax(self, logits: Tensor) -> Tensor:
        if self.device == CPU:  # NumPy's is vectorised; torch's is many times slower.
            return torch.from_numpy(logits.numpy().argmax(axis=1))
        return logits.argmax(dim=1)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """Each is [1, head, position, head size]."""
    scale, cap, sinks = scoring
    if cap is None and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = q.float() @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks[:, None, None])
    return ((scores - total).exp() @ v).to(q.dtype)
