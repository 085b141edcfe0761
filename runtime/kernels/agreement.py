"""Checks kernels against the reference on a small random input: at start-up on a GPU, and in the checks."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels.batch import build_batch
from sglang_repro.runtime.kernels.operands import (
    DeltaRule,
    Experts,
    Heads,
    Norm,
    PagedCache,
    RecurrentCache,
    Rope,
    Scoring,
)
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.scheduling.schedule_batch import NO_STATE, Chunk, StateRun

POOL_SLOTS, HIDDEN = 2000, 40
# Of the largest value: several roundings in a row, each in the last bit of that precision.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def tree_of_chunks(rng: random.Random, count: int) -> list[Chunk]:
    """Chunks whose contexts branch off each other, also inside rows that this same step writes."""
    free = rng.sample(range(POOL_SLOTS), POOL_SLOTS)
    chunks: list[Chunk] = []
    for _ in range(count):
        parent = list(rng.choice(chunks).slots) if chunks else []
        shared = parent[: rng.choice([0, len(parent), len(parent), rng.randint(0, len(parent))])]
        slots = shared + [free.pop() for _ in range(rng.choice([0, 1, 3, 40, 100]) or not shared)]
        rows = min(len(slots), rng.choice([1, 1, 1, 2, 7, 70]))
        start = len(slots) - rows
        chunks.append(Chunk([0] * rows, start, slot_array(slots), max(start, len(shared))))
    return chunks


def require_agreement(
    kernels: Kernels, heads: Heads, *, seed: int = 0, chunks: int = 6, recurrent: bool = True, **settings: Any
) -> dict[str, float]:
    """Returns each result's error, as a share of its largest value. Raises if one is too large.

    The other settings are those of `_Sample.results`.
    """
    tree = tree_of_chunks(random.Random(seed), chunks)
    actual, expected = (
        sample.results(tree, heads, **settings)
        | ({"the recurrent layers": sample.recurrence()} if recurrent else {})
        for sample in (_Sample(kernels, seed), _Sample(Kernels(), seed))
    )
    errors = {}
    for name, wanted in expected.items():
        errors[name] = error = float((actual[name].float().cpu() - wanted).abs().max() / wanted.abs().max())
        if not error <= TOLERANCES[kernels.dtype]:
            raise ArithmeticError(f"{name} is off the reference by {error:.2g} of its largest value")
    return errors


class _Sample:
    def __init__(self, kernels: Kernels, seed: int) -> None:
        self._kernels, self._generator = kernels, torch.Generator().manual_seed(seed)

    def results(
        self,
        chunks: list[Chunk],
        heads: Heads,
        window: int = POOL_SLOTS,
        head_norms: bool = False,
        share_prefixes: bool = True,
        odd_scoring: bool = False,
    ) -> dict[str, Tensor]:
        """`odd_scoring` gives attention a scale, a soft cap and sinks."""
        batch = build_batch(chunks, self._kernels.device, share_prefixes=share_prefixes)
        ops, rows = self._kernels, len(batch.tokens)
        x = ops.rms_norm(self._random(rows, HIDDEN), self._norm(HIDDEN))
        # Whatever the batch does not name is NaN, as fresh memory may be.
        pool = x.new_full((2, heads.kv, POOL_SLOTS, heads.size), torch.nan, dtype=ops.dtype)
        old = np.setdiff1d(np.concatenate([chunk.slots for chunk in chunks]), batch.write_slots)
        pool[:, :, old] = self._random(2, heads.kv, len(old), heads.size).to(ops.dtype)
        cache = PagedCache(pool, ops.plan(batch), window)
        qkv = ops.linear(x, self._layer((heads.query + 2 * heads.kv) * heads.size, HIDDEN))
        q, k, v = ops.split_heads(qkv, heads)
        if head_norms:
            q, k = ops.rms_norm(q, self._norm(heads.size)), ops.rms_norm(k, self._norm(heads.size))
        q, k = ops.rope(q, k, Rope(self._random(heads.size // 2), 1.1), cache.positions)
        scoring = Scoring(0.2, 3.0, self._random(heads.query) + 2) if odd_scoring else Scoring()

        gate_up = [self._layer(2 * 72, HIDDEN, gated=True) for _ in range(3)]
        down = [self._layer(HIDDEN, 72) for _ in range(3)]
        # Each row has its three scores far apart, so that no rounding changes its experts.
        routed = torch.cat([self._random(rows, 3).argsort().to(x), x[:, 3:]], dim=1)
        logits, masks = self._random(3, 1001), random.Random(rows)
        ops.mask(logits, {row: masks.randbytes(126) for row in (0, 2)})
        return {
            "attention": ops.attention(q, k, v, cache, scoring),
            "the KV pool": pool.nan_to_num(nan=4.0),
            "the MLP": ops.linear(ops.silu_and_mul(ops.linear(x, gate_up[0])), down[0]),
            "the experts": ops.experts(routed, Experts(ops.pack(torch.eye(3, HIDDEN)), gate_up, down, 2)),
            "the token mask": logits.clamp(min=-9),
            "the random numbers": ops.hashes(np.array([[rows, 2**32 - 1], [2**31, 0]], np.uint32), 1100),
            "the residual sum": self._residual(),
        }

    def _residual(self) -> Tensor:
        ops, (x, y) = self._kernels, self._random(2, 3, HIDDEN)
        normalised, plain = (ops.add_residual(x, y.to(ops.dtype)) for _ in range(2))
        return torch.cat([ops.rms_norm(normalised, self._norm(HIDDEN)), normalised, plain])

    def recurrence(self) -> Tensor:
        """One chunk starts from nothing and leaves a checkpoint, from which another goes on."""
        runs = [[StateRun(2, NO_STATE, 0), StateRun(19, 0, 1)], [StateRun(1, 0, 2)], [StateRun(1, 3, 3)]]
        chunks = [
            Chunk([0] * own[-1].end, 0, slot_array(range(20 * n, 20 * n + own[-1].end)), 0, state_runs=own)
            for n, own in enumerate(runs)
        ]
        ops, channels = self._kernels, 2 * 12 + 2 * 6
        states = [self._random(4, 3, channels), self._random(4, 2, 12, 6)]
        cache = RecurrentCache(states, ops.plan(build_batch(chunks, ops.device, share_prefixes=False)))
        qkv = ops.causal_conv(self._random(21, channels), self._random(4, channels), cache)
        y = ops.delta_rule(
            qkv, self._random(21, 4), DeltaRule(1, self._random(2).sigmoid(), self._random(2)), cache
        )
        return torch.cat([one.flatten() / one.abs().max() for one in (qkv, y, *states)])

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._kernels.device)

    def _norm(self, size: int) -> Norm:
        return Norm(self._random(size).sigmoid() + 0.5, 1e-5)

    def _layer(self, outputs: int, inputs: int, gated: bool = False) -> Any:
        weight = (self._random(outputs, inputs) / inputs**0.5).bfloat16()
        return self._kernels.pack(weight, gated=gated)
