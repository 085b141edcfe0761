"""The model's side. The loader shows it each matrix, and the runner each batch; a model never sees it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sglang_repro.inputs.devices import CPU
from sglang_repro.runtime.features.lora.files import Factors, plain_name, read_adapter
from sglang_repro.runtime.kernels.cpu import CpuKernels, SimdMatrix
from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.kernels.operands import Matrix
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.models.loader import Projection
from sglang_repro.runtime.scheduling.schedule_batch import Chunk

NO_ADAPTER = -1


class Adapters:
    def __init__(
        self, ops: Kernels, paths: Mapping[str, str] | None = None, sees_images: bool = True
    ) -> None:
        self._ops = ops
        self._numbers = {name: number for number, name in enumerate(paths or {})}
        self._factors = {name: read_adapter(name, path, sees_images) for name, path in (paths or {}).items()}
        self._used: set[str] = set()
        self.of_rows: Tensor | None = None
        """During a step in which any row has an adapter: the number of each one's."""

    def adapt(self, matrix: Matrix, stacked: Sequence[Projection]) -> Matrix:
        """Gives a matrix the updates to the projections that it is made of."""
        updates = {}
        for name, number in self._numbers.items():
            downs, ups = zip(*(self._share(name, part) for part in stacked), strict=True)
            if len(down := torch.cat(downs)):
                updates[number] = Factors(down, torch.block_diag(*ups))
        if not isinstance(matrix, SimdMatrix):
            return _Adapted(matrix, updates, self, self._ops) if updates else matrix
        for number, (down, up) in updates.items():  # There, a row pays for its own adapter alone.
            matrix.workspace.attach(matrix.native, number, down.numpy(), up.contiguous().numpy())
        return matrix

    def refuse_unused(self) -> None:
        for name, factors in self._factors.items():
            for module in sorted(factors.keys() - self._used):
                raise ValueError(
                    f"adapter {name!r} targets {module}, which is not implemented: "
                    "only the projections of this model's attention and dense MLPs are"
                )
        self._factors = {}

    @contextmanager
    def applied(self, chunks: Sequence[Chunk], first_rows: Sequence[int]) -> Iterator[bool]:
        """Held for a forward pass, whose products must then have every row. Yields whether any is adapted."""
        if not self._numbers or all(chunk.lora_path is None for chunk in chunks):
            yield False
            return
        numbers = np.full(sum(len(chunk.tokens) for chunk in chunks), NO_ADAPTER, np.int32)
        for chunk, row in zip(chunks, first_rows, strict=True):
            if chunk.lora_path is not None:
                numbers[row : row + len(chunk.tokens)] = self._numbers[chunk.lora_path]
        self._apply(upload(numbers, self._ops.device))
        try:
            yield True
        finally:
            self._apply(None)

    def _apply(self, numbers: Tensor | None) -> None:
        self.of_rows = numbers
        if isinstance(self._ops, CpuKernels):
            self._ops.workspace.adapt(None if numbers is None else numbers.numpy())

    def _share(self, name: str, part: Projection) -> Factors:
        """The adapter's factors for this rank's part of a projection. They are empty if it has none."""
        module, (outputs, inputs) = plain_name(part.name), part.stored.shape
        self._used.add(module)
        down, up = self._factors[name].get(module) or (torch.empty(0, inputs), torch.empty(outputs, 0))
        if (len(up), down.shape[1]) != (outputs, inputs):
            raise ValueError(
                f"adapter {name!r} is for another model: "
                f"its {module} is {len(up)} by {down.shape[1]}, and this one's {outputs} by {inputs}"
            )
        return Factors(down[:, part.inputs], up[part.rows])


class _Adapted(Matrix):
    """In PyTorch. All adapters' ranks lie side by side, and each row keeps those of its own."""

    def __init__(self, base: Matrix, updates: dict[int, Factors], adapters: Adapters, ops: Kernels) -> None:
        self.outputs, self._base, self._adapters = base.outputs, base, adapters
        numbers = ops.device, torch.float32 if ops.device == CPU else ops.dtype
        self._down = torch.cat([one.down for one in updates.values()]).to(*numbers)
        self._up = torch.cat([one.up for one in updates.values()], dim=1).to(*numbers)
        owners = [number for number, one in updates.items() for _ in one.down]
        self._owners = torch.tensor(owners, device=ops.device)

    def multiply(self, x: Tensor) -> Tensor:
        y = self._base.multiply(x)
        if (of_rows := self._adapters.of_rows) is None:
            return y
        low = F.linear(x.to(self._down.dtype), self._down).where(of_rows[:, None] == self._owners, 0)
        return y + F.linear(low, self._up).to(y.dtype)
