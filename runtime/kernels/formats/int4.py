"""`quantization=int4` in plain PyTorch, which is its definition.

The weights first become int8, as in `int8.py`. Each group of 16 then takes the nearest of a few grids of 16
even levels, which is 4 bits a weight and a byte a group. Every level is an int8, so the product is still one
exact sum of integers. Scaling in two such stages is QServe's idea (Lin et al., 2024).

An error counts for more where its input is large, and a trained model tends to give large inputs small
weights. So small columns are boosted and their inputs shrunk: some of calibration's gain, with no data.
"""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_repro.runtime.kernels.formats.int8 import quantise
from sglang_repro.runtime.kernels.operands import Matrix

GROUP, LEAST_SHIFT = 16, -18
GROUPS_AT_ONCE = 8192  # So that the search stays in the cache.


def boosts_of(weight: Tensor) -> Tensor:
    """From 1 to 4 for each input. In quarters, so that the order of these sums hardly ever matters."""
    sizes = weight.float().abs().sum(dim=0)
    return (4 * (sizes.mean() / sizes) ** 2).nan_to_num(4).clamp(4, 16).round() / 4


def lowest_level(spacing: Tensor, shift: Tensor | int) -> Tensor:
    return LEAST_SHIFT - 8 * spacing + 3 * shift


def fit_grids(groups: Tensor) -> Tensor:
    """For each row of integers, nine bytes: its spacing and shift, then its codes. Quarters avoid ties."""
    low, high = groups.aminmax(dim=1, keepdim=True)
    likely = torch.maximum((high - low) / 15, torch.maximum(high - 27, -low - 18) / 7.5).round()
    errors, nibbles = [], []
    for wider, further in product((-1, 0, 1), repeat=2):
        spacing = (likely + wider).clamp(1, 16)
        centred = ((high + low + spacing - 2 * LEAST_SHIFT + 0.25) / 6).round()
        first = ((-127 - lowest_level(spacing, 0)) / 3).round().clamp(min=0)  # All levels must be int8.
        last = ((126 - 15 * spacing - lowest_level(spacing, 0)) / 3).round().clamp(max=15)
        shift = (centred + further).clamp(first, last)
        above = groups - lowest_level(spacing, shift)
        codes = ((above + 0.25) / spacing).clamp(0, 15).round()
        errors.append((codes * spacing - above).square().sum(dim=1))
        nibbles.append(torch.cat([spacing - 1, shift, codes], dim=1).byte())
    best = torch.stack(nibbles)[torch.stack(errors).argmin(dim=0), torch.arange(len(groups))]
    return best[:, ::2] | best[:, 1::2] << 4


def integers_of(packed: Tensor) -> Tensor:
    """[output, group, byte] to [output, input]"""
    nibbles = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(2).float()
    spacing, shift, codes = nibbles[..., :1] + 1, nibbles[..., 1:2], nibbles[..., 2:]
    return (codes * spacing + lowest_level(spacing, shift)).flatten(1)


class Int4(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.outputs, self._boosts = len(weight), boosts_of(weight)
        integers, self._scales = quantise(weight * self._boosts)
        parts = [fit_grids(part.float()) for part in integers.view(-1, GROUP).split(GROUPS_AT_ONCE)]
        self._packed = torch.cat(parts).unflatten(0, (self.outputs, -1))
        self._bias = 0 if bias is None else bias.float()

    @staticmethod
    def bytes_each(dtype: torch.dtype) -> float:
        return 1 / 2 + 1 / GROUP

    def multiply(self, x: Tensor) -> Tensor:
        integers, scales = quantise(x / self._boosts)
        return F.linear(integers.float(), integers_of(self._packed)) * scales * self._scales.T + self._bias
