"""Executes steps on a model, and owns the tensors of the KV pool."""

from collections.abc import Sequence
from itertools import islice

import torch

from sglang_repro.runtime.kernels.batch import Batch, build_batch
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.sampling import read_logits
from sglang_repro.runtime.scheduling.step import Chunk, Reading

# Logits are a vocabulary wide, so scoring a long prompt takes them a few rows at a time.
LOGIT_ROWS = 96


class ModelRunner:
    def __init__(self, model: Llama, kv_tokens: int, *, tree_attention: bool) -> None:
        self._model = model
        self._tree_attention = tree_attention
        config = model.config
        try:
            pool = torch.empty(
                len(config.windows), 2, config.kv_heads, kv_tokens, config.head_size, dtype=torch.float32
            )
        except RuntimeError as error:
            size = kv_tokens * config.kv_bytes_per_token / 2**30
            raise ValueError(f"kv_tokens={kv_tokens} needs {size:.1f} GiB, which is not available") from error
        self._pool = list(pool)
        self.counts = {"encoded_pictures": 0}

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> list[list[Reading]]:
        batch = build_batch(chunks, share_prefixes=self._tree_attention)
        readouts = [readout for chunk in chunks for readout in chunk.readouts]
        rows = [
            span.row_begin + readout.position - chunk.start
            for chunk, span in zip(chunks, batch.spans, strict=True)
            for readout in chunk.readouts
        ]
        states = self._model.forward(self._embed(chunks, batch), batch, self._pool, rows)

        readings: list[Reading] = []
        for first in range(0, len(rows), LOGIT_ROWS):
            block = slice(first, first + LOGIT_ROWS)
            readings += read_logits(self._model.logits(states[block]), readouts[block])
        in_order = iter(readings)
        return [list(islice(in_order, len(chunk.readouts))) for chunk in chunks]

    def _embed(self, chunks: Sequence[Chunk], batch: Batch) -> torch.Tensor:
        x = self._model.embed(torch.from_numpy(batch.tokens).clamp(min=0))
        for chunk, span in zip(chunks, batch.spans, strict=True):
            for picture in chunk.pictures:
                found = [(row, picture.row_of(key)) for row, key in enumerate(chunk.tokens, span.row_begin)]
                if places := {row: own for row, own in found if own is not None}:
                    self.counts["encoded_pictures"] += not picture.is_encoded
                    x[list(places)] = picture.embeddings()[list(places.values())]
        return x
