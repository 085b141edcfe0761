"""Times the GPU's operators one by one, and fits a card for the simulator to them."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import pandas as pd
import torch

from sglang_repro.inputs.devices import CPU, choose_device
from sglang_repro.inputs.layer_cache import UNBOUNDED
from sglang_repro.runtime.benchmarks.gpu_timings import TINY, Row, Sizes
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels import gpu_kernels
from sglang_repro.runtime.kernels.batch import build_batch
from sglang_repro.runtime.kernels.operands import PLAIN_SCORING, Experts, Heads, Matrix, PagedCache
from sglang_repro.runtime.profiling.roofline import measure_ceilings
from sglang_repro.runtime.scheduling.schedule_batch import Chunk
from sglang_repro.runtime.simulation.fit_cards import fit_card
from sglang_repro.runtime.worker.cuda_graphs import cuda_capture

MATRICES = [(1024, 1024), (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1280, 8192)]
HEADS = [Heads(32, 32, 128), Heads(32, 8, 128), Heads(8, 1, 128)]
# Hidden size, an expert's width, experts, and those of a token: as in Qwen3-30B-A3B and Mixtral.
MIXTURES = [(2048, 768, 128, 8), (4096, 14336, 8, 2)]
# A timing goes round copies of its operands that are this large in all, so that the L2 cache holds none.
ROTATED_BYTES, CALLS, REPLAYS = 2**28, 12, 3
# The fit drops what beats the stated bandwidth, and a data sheet states about this much over a plain read.
SHEET_OVER_MEASURED = 1.1
PCIE_BYTES_PER_S = 32e9


def time_operators(kernels: str, sizes: Sizes) -> Iterator[Row]:
    bench = _Bench(kernels, sizes)
    tables = {
        "gemm": list(bench.products()),
        "decode_attention": list(bench.attention("context", (1, 8, 32, 128), (128, 1024, 8192))),
        "prefill_attention": list(bench.attention("tokens", (1, 4), (16, 128, 512, 2048, 8192))),
        "moe": list(bench.experts()),
    }
    device = bench.device
    ceilings = measure_ceilings(device, bench.dtype if device != CPU else torch.float32, threads=1)
    sheet = {
        "memory_bytes": 2**30 if device == CPU else torch.cuda.get_device_properties(device).total_memory,
        "memory_bytes_per_s": round(ceilings.bytes_per_s * SHEET_OVER_MEASURED),
        "bfloat16_flops": round(ceilings.operations_per_s),
        "link_bytes_per_s": PCIE_BYTES_PER_S,
        "host_bytes_per_s": PCIE_BYTES_PER_S,
        "borrows": "h100",
    }
    card = fit_card(sheet, {name: pd.DataFrame(rows) for name, rows in tables.items()})
    yield {"name": "A card for the simulator", "failure": None, "card": card, "operators": tables}


class _Bench:
    """Gives rows with the columns that `fit_card` reads. It takes any 16 bits for bfloat16."""

    def __init__(self, kernels: str, sizes: Sizes) -> None:
        self.device, self.dtype = choose_device("auto"), torch.float16
        self._is_tiny, self._rounds = sizes == TINY, sizes.rounds
        self._kernels = partial(gpu_kernels, kernels, device=self.device, dtype=self.dtype)
        self._random = partial(torch.randn, device=self.device, dtype=self.dtype)
        self._has_graphs = self.device != CPU and kernels == "triton"

    def products(self) -> Iterator[Row]:
        for n, k in [(32, 32)] if self._is_tiny else MATRICES:
            copies = self._copies(partial(self._matrix, n, k), 2 * n * k)
            for m in self._cases([1, 16, 64, 128, 256, 512, 2048, 8192]):
                x = self._random(m, k)
                time_us = self._time([partial(one.multiply, x) for one in copies])
                yield {"dtype": "bfloat16", "m": m, "n": n, "k": k, "time_us": time_us}

    def attention(self, length_is: str, batches: tuple[int, ...], lengths: tuple[int, ...]) -> Iterator[Row]:
        for heads, batch, length in (
            [(Heads(2, 1, 16), 1, 8)] if self._is_tiny else product(HEADS, batches, lengths)
        ):
            ops: Any = self._kernels(heads)
            rows, shape = length if length_is == "tokens" else 1, (2, heads.kv, batch * length, heads.size)
            contexts = (slot_array(range(at, at + length)) for at in range(0, batch * length, length))
            chunks = [Chunk([0] * rows, length - rows, slots, length) for slots in contexts]
            laid_out = build_batch(chunks, self.device, share_prefixes=False)
            q, plan = self._random(batch * rows, heads.query, heads.size), ops.plan(laid_out)
            pools = self._copies(partial(self._random, shape), 2 * torch.Size(shape).numel())
            calls = [partial(ops.attend, q, PagedCache(one, plan, UNBOUNDED), PLAIN_SCORING) for one in pools]
            sizes = {"heads": heads.query, "kv_heads": heads.kv, "head_dim": heads.size, "batch": batch}
            yield {"dtype": "bfloat16", **sizes, length_is: length, "time_us": self._time(calls)}
            del pools, calls

    def experts(self) -> Iterator[Row]:
        ops = self._kernels(HEADS[0])
        for hidden, width, count, top_k in [(32, 16, 4, 2)] if self._is_tiny else MIXTURES:
            gate_up = [self._matrix(2 * width, hidden) for _ in range(count)]
            down = [self._matrix(hidden, width) for _ in range(count)]
            layer = Experts(self._matrix(count, hidden), gate_up, down, top_k)
            sizes = {"hidden": hidden, "intermediate": width, "experts": count, "top_k": top_k}
            for tokens in self._cases([1, 8, 32, 128, 1024, 4096]):
                calls = [partial(ops.experts, self._random(tokens, hidden), layer) for _ in range(CALLS)]
                run = {"tp": 1, "ep": 1, "routing": "random", "tokens": tokens, "time_us": self._time(calls)}
                yield {"dtype": "bfloat16", **sizes, **run}

    def _cases(self, cases: list[Any]) -> list[Any]:
        return cases[:1] if self._is_tiny else cases

    def _matrix(self, outputs: int, inputs: int) -> Matrix:
        return self._kernels(HEADS[0]).pack(self._random(outputs, inputs) / inputs**0.5)

    def _copies(self, make: Callable[[], Any], bytes_each: int) -> list[Any]:
        return [make() for _ in self._cases(list(range(min(CALLS, -(-ROTATED_BYTES // bytes_each)))))]

    def _time(self, calls: Sequence[Callable[[], object]]) -> float:
        """Microseconds a call within a graph, as the median of the rounds."""
        turns = self._cases([calls[number % len(calls)] for number in range(CALLS)])

        def work() -> None:
            for call in turns:
                call()

        replay, seconds = cuda_capture()(work) if self._has_graphs else work, []
        for _ in range(self._rounds):
            self._wait()
            started = time.perf_counter()
            for _ in range(REPLAYS):
                replay()
            self._wait()
            seconds.append(time.perf_counter() - started)
        return round(1e6 * median(seconds) / REPLAYS / len(turns), 2)

    def _wait(self) -> None:
        if self.device != CPU:
            torch.cuda.synchronize(self.device)
