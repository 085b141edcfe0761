"""The operations in plain PyTorch. This is their definition: faster kernels override them, and test equal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from sglang_repro.inputs.devices import CPU
from sglang_repro.runtime.kernels.batch import NO_WRITE, Batch, Segment, StateRows
from sglang_repro.runtime.kernels.formats import FORMATS
from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.kernels.operands import (
    PLAIN_SCORING,
    DeltaRule,
    Experts,
    Gate,
    Gelu,
    Heads,
    Matrix,
    Norm,
    PagedCache,
    RecurrentCache,
    Rope,
    Scoring,
    Table,
)
from sglang_repro.runtime.scheduling.schedule_batch import NO_STATE

# Odd, so that multiplying by one loses no bit.
HASH_FACTORS = (0x21F0AAAD, 0x735A2D97)
# The delta rule takes so many tokens in one step, at a cost that grows with their square.
DELTA_CHUNK = 64


class Plan(NamedTuple):
    spans: list[Segment]
    state_runs: Sequence[StateRows]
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

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, sensitive: bool = False
    ) -> Matrix:
        """Lay out [outputs, inputs] once. `gated` hints that `silu_and_mul` will follow."""
        return FORMATS[self.format_of(sensitive)](weight.to(self.device), bias, self.dtype)

    def format_of(self, sensitive: bool) -> str:
        """A sensitive matrix, such as the head, would lose too much below 8 bits."""
        return "int8" if sensitive and self.quantization == "int4" else self.quantization

    def pack_table(self, weight: Tensor) -> Table:
        """An embedding, to be indexed by tokens."""
        if self.quantization == "none":
            return weight.to(self.device, copy=True)
        return self.pack(weight, sensitive=True)

    def weight_bytes(self, stored: torch.dtype) -> float:
        """The bytes that one weight of a packed matrix takes."""
        return FORMATS[self.quantization].bytes_each(self.dtype)

    def plan(self, batch: Batch) -> Any:
        """Prepare the indices that all layers of a step share."""
        (new,) = (batch.write_slots != NO_WRITE).nonzero()
        indices = (batch.positions, new, batch.write_slots[new])
        uploaded = (upload(array, self.device) for array in indices)
        return Plan(batch.spans, batch.state_runs, batch.slots, *uploaded)

    def linear(self, x: Tensor, layer: Matrix) -> Tensor:
        return layer.multiply(x)

    def add_residual(self, x: Tensor, y: Tensor) -> Tensor:
        """Neither may be changed afterwards: a GPU leaves the sum to the norm that follows."""
        return x + y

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

    def gated(self, x: Tensor, gates: Tensor, form: Gate = "sigmoid") -> Tensor:
        """A row has a gate for each of its numbers, or one for all. Gives each row's heads side by side."""
        if form == "sigmoid":
            return x.flatten(1) * gates.sigmoid()
        return x.flatten(1) * (F.silu(gates) if form == "silu" else self.gelu(gates, form))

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

    def causal_conv(self, x: Tensor, taps: Tensor, cache: RecurrentCache) -> Tensor:
        """SiLU of each channel's weighted sum over the last few tokens. `taps` has the oldest first."""

        def advance(past: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            seen = torch.cat([past, x])
            return F.silu((seen.unfold(0, len(taps), 1) * taps.T).sum(dim=2)), seen[len(x) :]

        return _in_runs(advance, cache.states[0], cache.plan, x)

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: RecurrentCache) -> Tensor:
        """The gated delta rule, with queries and keys of unit length. Gives [row, head, value size].

        A head's state S maps keys to values. At each token it decays, S += sigmoid(b) k (v - k S)ᵀ, and the
        result is q S over the root of the key size. `gates` has each head's `a`, and then each one's `b`.
        """
        _, heads, key_size, value_size = cache.states[1].shape
        qk, v = qkv.float().tensor_split([2 * rule.key_heads * key_size], dim=1)
        qk = qk.unflatten(1, (2, -1, key_size)).repeat_interleave(heads // rule.key_heads, dim=2)
        q, k = (qk * torch.rsqrt(qk.square().sum(dim=-1, keepdim=True) + 1e-6)).unbind(dim=1)
        a, b = gates.float().chunk(2, dim=1)
        log_decays, v = -rule.rates * F.softplus(a + rule.biases), v.unflatten(1, (heads, value_size))
        inputs = q * key_size**-0.5, k, v, log_decays[..., None], b.sigmoid()[..., None]
        return _in_runs(_delta_chunk, cache.states[1], cache.plan, *inputs)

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


def _in_runs(advance: Callable[..., tuple[Tensor, Tensor]], states: Tensor, plan: Any, *x: Tensor) -> Tensor:
    """`advance` takes a state and some rows of each input, and gives their results and the next state."""
    results = {}
    for begin, end, read, write in plan.state_runs:
        state = torch.zeros_like(states[write]) if read == NO_STATE else states[read]
        for row in range(begin, end, DELTA_CHUNK):
            results[row], state = advance(state, *(one[row : min(row + DELTA_CHUNK, end)] for one in x))
        states[write] = state
    return torch.cat([results[row] for row in sorted(results)])


def _delta_chunk(state: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    """A token's correction depends linearly on the earlier ones, so all solve one triangular system."""
    q, k, v, log_decays, strengths = (one.transpose(0, 1) for one in rows)
    # Summed for each pair of tokens by itself: a difference of two long sums would lose its low digits.
    between = log_decays.expand(-1, -1, k.shape[1]).tril(-1).cumsum(dim=1).exp().tril()
    since_start = log_decays.cumsum(dim=1).exp()
    errors = strengths * (v - since_start * (k @ state))
    overlaps = strengths * between * (k @ k.mT)
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    y = since_start * (q @ state) + (between * (q @ k.mT)) @ corrections
    return y.transpose(0, 1), since_start[:, -1:] * state + (between[:, -1:] * k.mT) @ corrections
