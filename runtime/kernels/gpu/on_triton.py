"""The GPU kernels with our own attention."""

import torch
from torch import Tensor
from triton import cdiv

from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.kernels.gpu.attention import attend_tiles, merge_parts
from sglang_repro.runtime.kernels.gpu.common import HEAD_BLOCK, GpuKernels
from sglang_repro.runtime.kernels.gpu.plan import TiledPlan
from sglang_repro.runtime.kernels.gpu.tiles import NARROW, PROGRAMS, WIDE
from sglang_repro.runtime.kernels.operands import PagedCache


class TritonKernels(GpuKernels):
    name = "triton"

    def plan(self, batch: Batch) -> TiledPlan:
        return TiledPlan.of(batch, self.heads, self.device)

    def attend(self, q: Tensor, cache: PagedCache) -> Tensor:
        (pool, plan, window, _), heads = cache, self.heads
        shape = {"HEADS": heads.query, **self._head_shape}
        parts = q.new_empty(len(plan.parts), heads.query, shape["PADDED"], dtype=torch.float32)
        part_weights = parts.new_empty(parts.shape[:2])
        for tiles, count, queries in (
            (plan.narrow, plan.narrow_count, NARROW),
            (plan.wide, plan.wide_count, WIDE),
        ):
            if len(tiles):
                attend_tiles[min(len(tiles), cdiv(2 * PROGRAMS, heads.kv)), heads.kv](
                    q,
                    pool,
                    plan.positions,
                    plan.table_address.view(torch.int64),
                    tiles,
                    count,
                    parts,
                    part_weights,
                    pool.shape[2],
                    window,
                    ROW_STRIDE=q.stride(0),
                    KV_HEADS=heads.kv,
                    QUERIES=queries,
                    KEYS=128 // self.dtype.itemsize,  # Two stages of these fit an A10G's shared memory.
                    num_stages=2,
                    **shape,
                )
        attended = q.new_empty(len(q), heads.query * heads.size)
        merge_parts[len(q), cdiv(heads.query, HEAD_BLOCK)](
            parts, part_weights, plan.parts, plan.part_bounds, attended, HEAD_BLOCK=HEAD_BLOCK, **shape
        )
        return attended
