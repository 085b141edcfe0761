"""Executes steps on a GPU. The host queues a whole step, and waits only when it wants the readings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sglang_repro.runtime.device_sampling import DeviceReadings
from sglang_repro.runtime.kernels.batch import Batch
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.runner import ModelRunner, by_chunk
from sglang_repro.runtime.scheduling.step import Chunk, Pending, Reading

if TYPE_CHECKING:
    from sglang_repro.runtime.kernels.gpu.graphs import Capture


class DeviceRunner(ModelRunner):
    def __init__(self, model: Llama, kv_tokens: int, *, tree_attention: bool) -> None:
        super().__init__(model, kv_tokens, tree_attention=tree_attention)
        self._graphs: Any = None
        self._last_drawn: Tensor | None = None

    @torch.inference_mode()
    def capture_graphs(self, capture: "Capture") -> None:
        from sglang_repro.runtime.kernels.gpu.graphs import Graphs

        model, pool = self._model, self._pool
        row = model.embed(self._indices([0]))
        self._graphs = Graphs(lambda x, plan: model.forward(x, plan, pool), row, model.shard.heads, capture)

    def run(self, chunks: Sequence[Chunk]) -> list[list[Reading]]:
        return self.launch(chunks)()

    @torch.inference_mode()
    def launch(self, chunks: Sequence[Chunk]) -> Pending:
        blocks = [
            DeviceReadings(self._model.logits(states), readouts, self._model.kernels)
            for states, readouts in self._final_states(chunks)
        ]
        self._last_drawn = torch.cat([block.drawn for block in blocks]) if blocks else None
        return lambda: by_chunk([reading for block in blocks for reading in block.wait()], chunks)

    def _forward(self, x: Tensor, batch: Batch, wanted_rows: Tensor) -> Tensor:
        plan = self._model.plan(batch)
        replayed: Tensor | None = self._graphs and self._graphs.forward(x, plan)
        return (
            self._model.forward(x, plan, self._pool, wanted_rows)
            if replayed is None
            else replayed[wanted_rows]
        )

    def _tokens(self, chunks: Sequence[Chunk], batch: Batch) -> Tensor:
        tokens = super()._tokens(chunks, batch)
        follows = {
            span.row_begin: chunk.follows
            for chunk, span in zip(chunks, batch.spans, strict=True)
            if chunk.follows is not None
        }
        if follows and self._last_drawn is not None:
            tokens[self._indices(list(follows))] = self._last_drawn[self._indices(list(follows.values()))]
        return tokens
