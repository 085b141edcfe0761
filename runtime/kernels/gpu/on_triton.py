"""The GPU kernels with our own attention."""

import torch
from torch import Tensor
from triton import cdiv

from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.kernels.gpu.attention import attend_tiles, merge_parts
from sglang_repro.runtime.kernels.gpu.layers import HEAD_BLOCK, GpuKernels
from sglang_repro.runtime.kernels.gpu.plan import TiledPlan
from sglang_repro.runtime.kernels.gpu.tiles import NARROW, PROGRAMS, WIDE


class TritonKernels(GpuKernels[TiledPlan]):
    name = "triton"

    def plan(self, batch: Batch, cos: Tensor, sin: Tensor) -> TiledPlan:
        return TiledPlan.of(batch, self.heads, cos, sin)

    def attend(self, qkv: Tensor, pool: Tensor, window: int, plan: TiledPlan) -> Tensor:
        heads, shape = self.heads, self._head_shape
        parts = qkv.new_empty(len(plan.parts), heads.query, shape["PADDED"], dtype=torch.float32)
        part_weights = parts.new_empty(parts.shape[:2])
        for tiles, count, queries in (
            (plan.narrow, plan.narrow_count, NARROW),
            (plan.wide, plan.wide_count, WIDE),
        ):
            if len(tiles):
                attend_tiles[min(len(tiles), cdiv(2 * PROGRAMS, heads.kv)), heads.kv](
                    qkv,
                    pool,
                    plan.positions,
                    plan.slots,
                    tiles,
                    count,
                    parts,
                    part_weights,
                    pool.shape[2],
                    window,
                    KV_HEADS=heads.kv,
                    QUERIES=queries,
                    KEYS=128 // self.dtype.itemsize,  # Two stages of these fit an A10G's shared memory.
                    num_stages=2,
                    **shape,
                )
        attended = qkv.new_empty(len(qkv), heads.query * heads.size)
        merge_parts[len(qkv), cdiv(heads.query, HEAD_BLOCK)](
            parts, part_weights, plan.parts, plan.part_bounds, attended, HEAD_BLOCK=HEAD_BLOCK, **shape
        )
        return attended
