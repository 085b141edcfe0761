"""Two ways to keep rounding out of a comparison with Transformers' own forward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sglang_repro.runtime.kernels.operands import Matrix
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.kernels.replay.recording import substituted

_NARROW = (torch.bfloat16, torch.float16)
# Rows that differ by this share of their length are the same. Float32's noise reaches 0.002 in pythia-160m.
SAME_ROW = 0.03


class InFloat32(TorchFunctionMode):
    """Widens each weight only while it is used."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.__getitem__:  # One expert is taken from many.
            args, kwargs = substituted(
                (args, kwargs), Tensor, lambda x: x.float() if x.dtype in _NARROW else x
            )
        return function(*args, **kwargs or {})


class SameRounding(Kernels):
    """A row that a matrix has met before gets the same product again.

    Otherwise the order of a sum would tip some rounding, and the layers would magnify that: in bfloat16,
    to a tenth of the spread of pythia-160m's logits.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._met: dict[Matrix, tuple[Tensor, Tensor]] = {}

    def linear(self, x: Tensor, layer: Matrix) -> Tensor:
        x, y = x.float(), layer.multiply(x).float()
        rows, products = self._met.get(layer, (x[:0], y[:0]))
        if len(rows):
            distances, nearest = (x[:, None] - rows).norm(dim=2).min(dim=1)
            y = products[nearest].where((distances <= SAME_ROW * x.norm(dim=1))[:, None], y)
        self._met[layer] = torch.cat([rows, x]), torch.cat([products, y])
        return y
