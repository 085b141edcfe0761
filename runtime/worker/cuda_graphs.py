"""Replays small batches from CUDA graphs, where launching each kernel would take longer than running it.

A graph has fixed shapes and addresses. So a batch is copied into the buffers of the next larger size, whose
other rows are padding.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_repro.runtime.kernels.gpu.plan import TiledPlan
from sglang_repro.runtime.kernels.operands import LayerPool
from sglang_repro.runtime.models.model import Model

SIZES = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 1025, 64))

Replay = Callable[[], None]
Capture = Callable[[Replay], Replay]


class _Graph(NamedTuple):
    x: Tensor
    plan: TiledPlan
    replay: Replay


class Graphs:
    def __init__(self, model: Model, pool: list[LayerPool], capture: Capture) -> None:
        def graph(rows: int) -> _Graph:
            x = torch.zeros(rows, model.config.hidden_size, device=model.ops.device)
            plan = TiledPlan.blank(rows, model.heads, model.ops.device)

            def work() -> None:
                x.copy_(model.forward(x, plan, pool))

            return _Graph(x, plan, capture(work))

        # The largest goes first, so that the others fit in the memory that it has used.
        self._graphs = {rows: graph(rows) for rows in reversed(SIZES)}

    def forward(self, x: Tensor, plan: TiledPlan) -> Tensor | None:
        """None if the batch is too large. The next call overwrites the result."""
        if len(x) > SIZES[-1]:
            return None
        graph = self._graphs[SIZES[bisect_left(SIZES, len(x))]]
        graph.plan.take_in(plan)
        graph.x[: len(x)], graph.x[len(x) :] = x, 0
        graph.replay()
        return graph.x[: len(x)]


def cuda_capture() -> Capture:
    # Torch's own stream for captures is shared by the process, and lies on the first GPU that it captured on.
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(work: Replay) -> Replay:
        work()  # Kernels are compiled on their first launch, which a capture cannot hold.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return capture
