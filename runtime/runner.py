"""Executes steps on a model, and owns the tensors of the KV pool."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from sglang_repro.runtime.devices import allocate, upload
from sglang_repro.runtime.kernels.batch import Batch, build_batch
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.sampling import read_logits
from sglang_repro.runtime.scheduling.step import Chunk, Reading, Readout

# Logits are a vocabulary wide, so scoring a long prompt takes them a few rows at a time.
LOGIT_ROWS = 96


class ModelRunner:
    def __init__(self, model: Llama, kv_tokens: int, *, tree_attention: bool) -> None:
        self._model, self._device = model, model.kernels.device
        self._tree_attention = tree_attention
        heads, dtype = model.shard.heads, model.kernels.dtype
        shape = torch.Size([len(model.config.windows), 2, heads.kv, kv_tokens, heads.size])
        try:
            self._pool = list(allocate(shape, dtype, self._device))
        except (RuntimeError, MemoryError) as error:
            size = shape.numel() * dtype.itemsize / 2**30
            raise ValueError(f"kv_tokens={kv_tokens} needs {size:.1f} GiB, which is not available") from error

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> list[list[Reading]]:
        readings: list[Reading] = []
        for states, readouts in self._final_states(chunks):
            readings += read_logits(self._model.logits(states), readouts)
        return by_chunk(readings, chunks)

    def _final_states(self, chunks: Sequence[Chunk]) -> list[tuple[Tensor, list[Readout]]]:
        """Run the layers. The rows that are to be read come in blocks, and on the first rank only."""
        batch = build_batch(chunks, share_prefixes=self._tree_attention)
        readouts = [readout for chunk in chunks for readout in chunk.readouts]
        rows = [
            span.row_begin + readout.position - chunk.start
            for chunk, span in zip(chunks, batch.spans, strict=True)
            for readout in chunk.readouts
        ]
        states = self._forward(self._embed(chunks, batch), batch, self._indices(rows))
        firsts = range(0, len(rows) if self._model.shard.is_first else 0, LOGIT_ROWS)
        return [(states[at : at + LOGIT_ROWS], readouts[at : at + LOGIT_ROWS]) for at in firsts]

    def _forward(self, x: Tensor, batch: Batch, wanted_rows: Tensor) -> Tensor:
        return self._model.forward(x, self._model.plan(batch), self._pool, wanted_rows)

    def _tokens(self, chunks: Sequence[Chunk], batch: Batch) -> Tensor:
        return upload(batch.tokens.clip(min=0), self._device)

    def _embed(self, chunks: Sequence[Chunk], batch: Batch) -> Tensor:
        x = self._model.embed(self._tokens(chunks, batch))
        for chunk, span in zip(chunks, batch.spans, strict=True):
            for picture in chunk.pictures:
                if places := picture.rows_in(chunk.tokens):
                    own = picture.embeddings()[list(places.values())]
                    x[span.row_begin + self._indices(list(places))] = own.to(x)
        return x

    def _indices(self, numbers: list[int]) -> Tensor:
        return upload(np.array(numbers, np.int64), self._device)


def by_chunk(readings: list[Reading], chunks: Sequence[Chunk]) -> list[list[Reading]]:
    in_order = iter(readings)
    return [list(islice(in_order, len(chunk.readouts))) for chunk in chunks]
