"""A step's indices on the device."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sglang_repro.runtime.kernels.batch import NO_WRITE, Batch
from sglang_repro.runtime.kernels.gpu.tiles import Tile, cut_into_tiles
from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.kernels.operands import Heads

ALIGNMENT = 4  # Elements. Triton compiles anew for a pointer that is not a multiple of 16 bytes.


@dataclass(frozen=True)
class TiledPlan:
    write_slots: Tensor
    positions: Tensor
    slots: Tensor
    narrow: Tensor
    narrow_count: Tensor
    wide: Tensor
    wide_count: Tensor
    parts: Tensor
    part_bounds: Tensor

    @classmethod
    def of(cls, batch: Batch, heads: Heads, device: torch.device) -> Self:
        """All in one transfer."""
        narrow, wide, parts, bounds = cut_into_tiles(batch, heads)
        narrow_count, wide_count = (np.array([len(tiles)], np.int32) for tiles in (narrow, wide))
        arrays = [batch.write_slots, batch.positions, batch.slots]
        arrays += [narrow, narrow_count, wide, wide_count, parts, bounds]
        padded = [np.resize(array, array.size + -array.size % ALIGNMENT) for array in arrays]
        pieces = upload(np.concatenate(padded), device).split([len(array) for array in padded])
        return cls(*(p[: a.size].view(a.shape) for p, a in zip(pieces, arrays, strict=True)))

    @classmethod
    def blank(cls, rows: int, parts: int, slots: Tensor) -> Self:
        """Room for a plan of up to this size. It attends to nothing, and writes nothing."""
        zeros, tiles = slots.new_zeros, (parts, len(Tile._fields))
        return cls(
            write_slots=slots.new_full([rows], NO_WRITE),
            positions=zeros(rows),
            slots=slots,
            narrow=zeros(tiles),
            narrow_count=zeros(1),
            wide=zeros(tiles),
            wide_count=zeros(1),
            parts=zeros(parts),
            part_bounds=zeros(rows + 1),
        )

    def has_room_for(self, plan: Self) -> bool:
        return all(len(tensor) <= len(getattr(self, name)) for name, tensor in vars(plan).items())

    def take_in(self, plan: Self) -> None:
        """The rows that are left over become padding. No kernel reads past the end of the other lists."""
        self.write_slots.fill_(NO_WRITE)
        self.part_bounds.fill_(len(plan.parts))
        for name, tensor in vars(plan).items():
            getattr(self, name)[: len(tensor)] = tensor
