"""Tries kernels against the reference on a small random input: at start-up on a GPU, and in the checks."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels.batch import Batch, build_batch
from sglang_repro.runtime.kernels.interface import (
    AttentionWeights,
    ExpertWeights,
    Heads,
    Kernels,
    MlpWeights,
    Norm,
)
from sglang_repro.runtime.kernels.reference import ReferenceKernels
from sglang_repro.runtime.scheduling.step import Chunk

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
    kernels: Kernels[Any, Any],
    heads: Heads,
    *,
    seed: int = 0,
    chunks: int = 6,
    window: int = POOL_SLOTS,
    head_norms: bool = False,
    share_prefixes: bool = True,
) -> dict[str, float]:
    """Returns each result's error, as a share of its largest value. Raises if one is too large."""
    batch = build_batch(tree_of_chunks(random.Random(seed), chunks), share_prefixes=share_prefixes)
    actual, expected = (
        _Trial(one, seed).results(batch, heads, window, head_norms) for one in (kernels, ReferenceKernels())
    )
    errors = {}
    for name, wanted in expected.items():
        errors[name] = error = float((actual[name].float().cpu() - wanted).abs().max() / wanted.abs().max())
        if not error <= TOLERANCES[kernels.dtype]:
            raise ArithmeticError(f"{name} is off the reference by {error:.2g} of its largest value")
    return errors


class _Trial:
    def __init__(self, kernels: Kernels[Any, Any], seed: int) -> None:
        self._kernels, self._generator = kernels, torch.Generator().manual_seed(seed)

    def results(self, batch: Batch, heads: Heads, window: int, head_norms: bool) -> dict[str, Tensor]:
        kernels, rows = self._kernels, len(batch.tokens)
        x, angles = self._random(rows, HIDDEN), self._random(rows, heads.size // 2)
        attention = AttentionWeights(
            self._norm(HIDDEN),
            self._layer((heads.query + 2 * heads.kv) * heads.size, HIDDEN),
            self._layer(HIDDEN, heads.query * heads.size),
            window,
            *(self._norm(heads.size) if head_norms else None for _ in range(2)),
        )
        # Whatever the batch does not name is NaN, as fresh memory may be.
        pool = x.new_full((2, heads.kv, POOL_SLOTS, heads.size), torch.nan, dtype=kernels.dtype)
        old = np.setdiff1d(batch.slots, batch.write_slots)
        pool[:, :, old] = self._random(2, heads.kv, len(old), heads.size).to(kernels.dtype)
        attended = kernels.attention(x, attention, pool, kernels.plan(batch, angles.cos(), angles.sin()))

        norm = self._norm(HIDDEN)
        mlps = [
            MlpWeights(norm, self._layer(2 * 72, HIDDEN, gated=True), self._layer(HIDDEN, 72))
            for _ in range(3)
        ]
        # Each row has its three scores far apart, so that no rounding changes its experts.
        routed = torch.cat([self._random(rows, 3).argsort().float(), x[:, 3:]], dim=1)
        experts = ExpertWeights(kernels.pack(torch.eye(3, HIDDEN) / norm.gain.cpu()), mlps, per_token=2)
        logits = self._random(3, 1001)
        kernels.mask(logits, (self._random(3, 126) * 999).long().to(torch.uint8))
        return {
            "attention": attended,
            "the KV pool": pool.nan_to_num(nan=4.0),
            "the MLP": kernels.mlp(x, mlps[0]),
            "the experts": kernels.experts(routed, experts),
            "the token mask": logits.clamp(min=-9),
        }

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._kernels.device)

    def _norm(self, size: int) -> Norm:
        return Norm(self._random(size).sigmoid() + 0.5, 1e-5)

    def _layer(self, outputs: int, inputs: int, gated: bool = False) -> Any:
        weight = (self._random(outputs, inputs) / inputs**0.5).bfloat16()
        return self._kernels.pack(weight, gated=gated)
