"""The GPU kernels with our own attention."""

import torch
from torch import Tensor
from triton import cdiv

from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.kernels.gpu import tiles
from sglang_repro.runtime.kernels.gpu.attention import attend_tiles, merge_parts
from sglang_repro.runtime.kernels.gpu.common import GpuKernels
from sglang_repro.runtime.kernels.gpu.plan import TiledPlan
from sglang_repro.runtime.kernels.operands import PagedCache, Scoring

# More tiles than this are taken in turns, so that a graph's launch is not mostly idle programs.
MOST_PROGRAMS = 2048
# Of the keys that a program takes at a time.
KEY_BYTES = 2**14


class TritonKernels(GpuKernels):
    name = "triton"

    def plan(self, batch: Batch) -> TiledPlan:
        return TiledPlan.of(batch, self.heads, self.device)

    def attend(self, q: Tensor, cache: PagedCache, scoring: Scoring) -> Tensor:
        pool, plan, heads = cache.pool, cache.plan, self.heads
        shape = {"HEADS": heads.query, **self._head_shape}
        attended = q.new_empty(len(q), heads.query * heads.size)
        parts = q.new_empty(len(plan.parts), heads.query, shape["PADDED"], dtype=torch.float32)
        part_weights, table_address = parts.new_empty(parts.shape[:2]), plan.table_address.view(torch.int64)
        for own, count, kind in (
            (plan.narrow, plan.narrow_count, tiles.NARROW),
            (plan.wide, plan.wide_count, tiles.WIDE),
        ):
            if len(own):
                attend_tiles[heads.kv, min(len(own), cdiv(MOST_PROGRAMS, heads.kv))](
                    *(q, pool, cache.places, plan.positions, table_address, own, count),
                    *(plan.part_bounds, parts, part_weights, attended, scoring.sinks),
                    *(pool.shape[2], cache.window),
                    SCALE=scoring.scale or heads.size**-0.5,
                    SOFT_CAP=scoring.soft_cap or None,
                    ROW_STRIDE=q.stride(0),
                    KV_HEADS=heads.kv,
                    QUERIES=kind.queries,
                    KEYS=max(16, KEY_BYTES // (max(128, shape["PADDED"]) * self.dtype.itemsize)),
                    num_warps=kind.warps,
                    num_stages=kind.stages if self._is_roomy else 2,
                    **shape,
                )
        if len(plan.parts) > len(q):
            # Few rows have many parts each, since their keys are split over the whole GPU.
            part_block, head_block = (32, 1) if len(q) <= 16 else (2, 8)
            merge_parts[len(q), cdiv(heads.query, head_block)](
                *(parts, part_weights, plan.parts, plan.part_bounds, attended),
                HEAD_BLOCK=head_block,
                PART_BLOCK=part_block,
                **shape,
            )
        return attended
