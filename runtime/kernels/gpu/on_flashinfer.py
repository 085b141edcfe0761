"""The GPU kernels with FlashInfer's attention."""

import os
import sysconfig
from dataclasses import dataclass, field
from typing import Any

import flashinfer
import torch
from torch import Tensor

from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.kernels.gpu.cascade import cascade_levels
from sglang_repro.runtime.kernels.gpu.common import GpuKernels
from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.kernels.operands import Heads, PagedCache

WORKSPACE_BYTES = 256 * 2**20
NO_WINDOW = -1


@dataclass(frozen=True)
class CascadePlan:
    batch: Batch
    longest: int
    write_slots: Tensor
    positions: Tensor
    planned: dict[int, Any] = field(default_factory=dict)
    """A cascade for each window that a layer has asked for."""


class FlashInferKernels(GpuKernels):
    name = "flashinfer"

    def __init__(self, heads: Heads, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(heads, device, dtype)
        # It compiles as it runs, with the `ninja` beside this Python, which may not be on the path.
        if (scripts := sysconfig.get_path("scripts")) not in os.get_exec_path():
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts])
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._cascades: dict[tuple[int, int], Any] = {}

    def plan(self, batch: Batch) -> CascadePlan:
        write_slots, positions = upload(batch.write_slots, self.device), upload(batch.positions, self.device)
        return CascadePlan(batch, int(batch.positions.max()) + 1, write_slots, positions)

    def attend(self, q: Tensor, cache: PagedCache) -> Tensor:
        pool, plan, window, _ = cache
        window_left = window - 1 if window < plan.longest else NO_WINDOW
        if window_left not in plan.planned:
            plan.planned[window_left] = self._planned(plan.batch, window_left)
        keys, values = pool.transpose(1, 2)[:, :, None]  # Views, each [page, token, KV head, head size].
        attended: Tensor = plan.planned[window_left].run(q.contiguous(), (keys, values))
        return attended.flatten(1)

    def _planned(self, batch: Batch, window_left: int) -> Any:
        # A window counts back from the end of each level's own keys, so with one there is a single level.
        levels = cascade_levels(batch, share_prefixes=window_left == NO_WINDOW)
        if (key := (len(levels), window_left)) not in self._cascades:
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
            window_left=window_left,
            q_data_type=self.dtype,
        )
        return self._cascades[key]
