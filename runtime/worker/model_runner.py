"""Runs a schedule batch through the model and the sampler, and owns the tensors of the KV pool."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from sglang_repro.runtime.kernels.batch import Batch, build_batch
from sglang_repro.runtime.kernels.memory import allocate, upload
from sglang_repro.runtime.models.fusion import fuse
from sglang_repro.runtime.models.model import Model
from sglang_repro.runtime.scheduling.schedule_batch import BatchOutput, Chunk, Pending
from sglang_repro.runtime.worker.cuda_graphs import Capture, Graphs
from sglang_repro.runtime.worker.sampler import Sampler
from sglang_repro.runtime.worker.threads import ThreadGovernor

# Logits are a vocabulary wide, so scoring a long prompt takes them a few rows at a time.
LOGIT_ROWS = 96


class ModelRunner:
    def __init__(self, model: Model, kv_tokens: int, threads: int, *, tree_attention: bool) -> None:
        self._model, self._device = model, model.ops.device
        self._tree_attention = tree_attention
        self._threads = ThreadGovernor(threads)
        fused = fuse(model)
        self._forward, self.is_fused = fused or model.forward, fused is not None
        self._graphs: Graphs | None = None
        self._last_tokens: Tensor | None = None
        heads, dtype = model.heads, model.ops.dtype
        shape = torch.Size([model.config.layers, 2, heads.kv, kv_tokens, heads.size])
        try:
            self._pool = list(allocate(shape, dtype, self._device))
        except (RuntimeError, MemoryError) as error:
            size = shape.numel() * dtype.itemsize / 2**30
            raise ValueError(f"kv_tokens={kv_tokens} needs {size:.1f} GiB, which is not available") from error

    @torch.inference_mode()
    def launch(self, chunks: Sequence[Chunk]) -> Pending:
        batch = build_batch(chunks, share_prefixes=self._tree_attention)
        inputs = [one for chunk in chunks for one in chunk.sampler_inputs]
        rows = [
            span.row_begin + one.position - chunk.start
            for chunk, span in zip(chunks, batch.spans, strict=True)
            for one in chunk.sampler_inputs
        ]
        model = self._model
        with self._threads.fitted():
            x, plan, wanted = self._embed(chunks, batch), model.ops.plan(batch), self._indices(rows)
            replayed = self._graphs.forward(x, plan) if self._graphs else None
            states = self._forward(x, plan, self._pool, wanted) if replayed is None else replayed[wanted]
            samplers = [
                Sampler(model.logits(states[at:][:LOGIT_ROWS]).float(), inputs[at:][:LOGIT_ROWS], model.ops)
                for at in range(0, len(rows) if model.shard.is_first else 0, LOGIT_ROWS)
            ]
        self._last_tokens = torch.cat([sampler.tokens for sampler in samplers]) if samplers else None

        def wait() -> BatchOutput:
            outputs = (output for sampler in samplers for output in sampler.outputs())
            return [list(islice(outputs, len(chunk.sampler_inputs))) for chunk in chunks]

        return wait

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture) -> None:
        self._graphs = Graphs(self._model, self._pool, capture)

    def _embed(self, chunks: Sequence[Chunk], batch: Batch) -> Tensor:
        if not self._model.shard.is_first:  # The other ranks get the first one's by a sum.
            return torch.zeros(len(batch.tokens), self._model.config.hidden_size, device=self._device)
        placed = [(span.row_begin, chunk) for span, chunk in zip(batch.spans, chunks, strict=True)]
        tokens = upload(batch.tokens.clip(min=0), self._device)
        follows = {row: chunk.follows for row, chunk in placed if chunk.follows is not None}
        if follows and self._last_tokens is not None:
            tokens[self._indices(list(follows))] = self._last_tokens[self._indices(list(follows.values()))]
        x = self._model.embed(tokens, upload(batch.positions, self._device)).float()
        for row, chunk in placed:
            for picture in chunk.pictures:
                if places := picture.rows_in(chunk.tokens):
                    x[row + self._indices(list(places))] = picture.embeddings()[list(places.values())].to(x)
        return x

    def _indices(self, numbers: list[int]) -> Tensor:
        return upload(np.array(numbers, np.int64), self._device)
