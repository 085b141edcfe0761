"""A step's indices on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sglang_repro.runtime.kernels.batch import NO_WRITE, Batch, StateRows
from sglang_repro.runtime.kernels.gpu.tiles import WIDE, Tile, cut_into_tiles, most_parts
from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.kernels.operands import Heads

ALIGNMENT = 4  # Elements. Triton compiles anew for a pointer that is not a multiple of 16 bytes.
PADDING = np.zeros(ALIGNMENT, np.int32)


@dataclass(frozen=True)
class TiledPlan:
    write_slots: Tensor
    positions: Tensor
    table_address: Tensor
    """In two halves. The table may move as it grows, and a graph's arguments may not."""
    narrow: Tensor
    narrow_count: Tensor
    wide: Tensor
    wide_count: Tensor
    parts: Tensor
    part_bounds: Tensor
    state_waves: Sequence[Tensor] = ()
    """Their number decides the launches, so no graph can hold a recurrent layer."""

    @classmethod
    def of(cls, batch: Batch, heads: Heads, device: torch.device) -> Self:
        """All in one transfer."""
        narrow, wide, parts, bounds = cut_into_tiles(batch, heads)
        narrow_count, wide_count = (np.array([len(tiles)], np.int32) for tiles in (narrow, wide))
        arrays = [
            batch.write_slots,
            batch.positions,
            np.array([batch.slots.data_ptr()], np.int64).view(np.int32),
        ]
        arrays += [narrow, narrow_count, wide, wide_count, parts, bounds]
        padded = [part for one in arrays for part in (one.ravel(), PADDING[: -one.size % ALIGNMENT])]
        pieces = upload(np.concatenate(padded), device).split([len(part) for part in padded])[::2]
        plan = cls(*(piece.view(one.shape) for piece, one in zip(pieces, arrays, strict=True)))
        return replace(plan, state_waves=state_waves(batch, device)) if batch.state_runs else plan

    @classmethod
    def blank(cls, rows: int, heads: Heads, device: torch.device) -> Self:
        """Room for a plan of up to this many rows. It attends to nothing, and writes nothing."""
        zeros, parts = partial(torch.zeros, dtype=torch.int32, device=device), most_parts(rows)
        tiles = (parts * -(-heads.query // heads.kv // WIDE.queries), len(Tile._fields))
        return cls(
            write_slots=zeros(rows).fill_(NO_WRITE),
            positions=zeros(rows),
            table_address=zeros(2),
            narrow=zeros(tiles),
            narrow_count=zeros(1),
            wide=zeros(tiles),
            wide_count=zeros(1),
            parts=zeros(parts),
            part_bounds=zeros(rows + 1),
        )

    def take_in(self, plan: Self) -> None:
        """The rows that are left over become padding. No kernel reads past the end of the other lists."""
        self.write_slots.fill_(NO_WRITE)
        self.part_bounds.fill_(len(plan.parts))
        for name, tensor in vars(plan).items():
            if isinstance(tensor, Tensor):
                getattr(self, name)[: len(tensor)] = tensor


def state_waves(batch: Batch, device: torch.device) -> list[Tensor]:
    """The batch's runs of recurrent rows, in groups that can each run at once."""
    waves: dict[int, list[StateRows]] = {}
    after_write: dict[int, int] = {}
    after_use: dict[int, int] = {}
    for run in batch.state_runs:
        wave = max(after_write.get(run.read, 0), after_use.get(run.write, 0))
        after_use[run.read] = max(after_use.get(run.read, 0), wave + 1)
        after_write[run.write] = after_use[run.write] = wave + 1
        waves.setdefault(wave, []).append(run)
    return [upload(np.array(runs, np.int32), device) for runs in waves.values()]
