"""A model's forward pass, replayed from a recording for as long as that is the same computation."""

import logging
from typing import Any

from torch import Tensor

from sglang_repro.runtime.kernels.cpu import CpuKernels
from sglang_repro.runtime.kernels.operands import LayerPool
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.kernels.replay.program import Replay
from sglang_repro.runtime.kernels.replay.recording import Unrecordable
from sglang_repro.runtime.kernels.replay.snapshot import Snapshot
from sglang_repro.runtime.models.model import Model

_log = logging.getLogger(__name__)


class RecordedModel:
    def __init__(self, model: Model, pool: list[LayerPool]) -> None:
        self._model, self._pool = model, pool
        self._record()

    def current(self) -> Replay | None:
        """None if the model has to run operation by operation."""
        if self._replay and self._snapshot.has_changed():
            self._record()
        return self._replay

    def _record(self) -> None:
        self._replay: Replay | None = None
        model = self._model
        if isinstance(model.ops, CpuKernels) and model.shard.is_whole and model.equations is not None:
            try:
                self._snapshot = Snapshot(model.equations, "forward")
                self._replay = Replay(self._forward, model.ops, model.config.hidden_size)
            except Exception:  # If the fault is the model's, its first step raises it again.
                _log.info("%s cannot be recorded", type(model).__name__, exc_info=True)

    def _forward(self, ops: Kernels, x: Tensor, plan: Any) -> Tensor:
        real, self._model.ops = self._model.ops, ops
        try:
            return self._model.forward(x, plan, self._pool)
        finally:
            self._model.ops = real
            if self._snapshot.has_changed():
                self._snapshot.restore()
                raise Unrecordable("it keeps state from one step to the next")
