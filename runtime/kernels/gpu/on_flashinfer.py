"""The GPU kernels with FlashInfer's attention."""

import os
import sysconfig
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flashinfer
import torch
from torch import Tensor

from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.kernels.gpu.cascade import cascade_levels
from sglang_repro.runtime.kernels.gpu.common import GpuKernels
from sglang_repro.runtime.kernels.gpu.plan import state_waves
from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.kernels.operands import Heads, PagedCache, Scoring

WORKSPACE_BYTES = 256 * 2**20
NO_WINDOW = -1


class Variant(NamedTuple):
    """Under FlashInfer's names."""

    window_left: int
    sm_scale: float | None
    logits_soft_cap: float | None


@dataclass(frozen=True)
class CascadePlan:
    batch: Batch
    longest: int
    write_slots: Tensor
    positions: Tensor
    state_waves: list[Tensor]
    planned: dict[Variant, Any] = field(default_factory=dict)
    """A cascade for each variant that a layer has asked for."""


class FlashInferKernels(GpuKernels):
    name = "flashinfer"

    def __init__(self, heads: Heads, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(heads, device, dtype)
        # It compiles as it runs, with the `ninja` beside this Python, which may not be on the path.
        if (scripts := sysconfig.get_path("scripts")) not in os.get_exec_path():
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts])
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._cascades: dict[tuple[int, Variant], Any] = {}

    def plan(self, batch: Batch) -> CascadePlan:
        write_slots, positions = upload(batch.write_slots, self.device), upload(batch.positions, self.device)
        longest = int(batch.positions.max()) + 1
        return CascadePlan(batch, longest, write_slots, positions, state_waves(batch, self.device))

    def attend(self, q: Tensor, cache: PagedCache, scoring: Scoring) -> Tensor:
        if scoring.sinks is not None:
            raise ValueError("kernels=flashinfer has no attention sinks; kernels=triton has")
        pool, plan, window = cache.pool, cache.plan, cache.window
        variant = Variant(window - 1 if window < plan.longest else NO_WINDOW, scoring.scale, scoring.soft_cap)
        if variant not in plan.planned:
            plan.planned[variant] = self._planned(plan.batch, variant)
        keys, values = pool.transpose(1, 2)[:, :, None]  # Views, each [page, token, KV head, head size].
        attended: Tensor = plan.planned[variant].run(q.contiguous(), (keys, values))
        return attended.flatten(1)

    def _planned(self, batch: Batch, variant: Variant) -> Any:
        # A window counts back from the end of each level's own keys, so with one there is a single level.
        levels = cascade_levels(batch, share_prefixes=variant.window_left == NO_WINDOW)
        if (key := (len(levels), variant)) not in self._cascades:
            self._cascades[key] = flashinfer.MultiLevelCascadeAttentionWrapper(
                len(levels), self._workspace, "NHD"
            )
        # It reads the bounds on the host, so they are left there.
        self._cascades[key].plan(
            qo_indptr_arr=[torch.from_numpy(level.row_bounds) for level in levels],
            paged_kv_indptr_arr=[torch.from_numpy(level.slot_bounds) for level in levels],
            paged_kv_indices_arr=[level.slots for level in levels],
            paged_kv_last_page_len=[torch.from_numpy(level.last_page_lengths) for level in levels],
            num_qo_heads=self.heads.query,
            num_kv_heads=self.heads.kv,
            head_dim=self.heads.size,
            page_size=1,
            causal=True,
            q_data_type=self.dtype,
            **variant._asdict(),
        )
        return self._cascades[key]
