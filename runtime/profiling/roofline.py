"""The least work that a forward pass needs, and the most that this machine can do in a second."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from sglang_repro.inputs.devices import CPU
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.protocol import Ceilings
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.scheduling.schedule_batch import Chunk
from sglang_repro.runtime.worker.placement import Placement
from sglang_repro.runtime.worker.threads import use_threads

# For each way of measuring. A shared machine has slow spells, and the best try must outlast one.
TRIES, TRY_FOR_S = 3, 0.15


class Demand:
    """Counts the products and attention, each weight once and each cached key once. A vision tower, norms
    and sampling are left out, so the limit is if anything too strict.
    """

    def __init__(self, config: ModelConfig, placement: Placement) -> None:
        self._config, self._weight_bytes = config, placement.weight_bytes
        self._kv_bytes = config.kv_bytes_per_token(getattr(torch, placement.dtype))
        self._is_read = np.zeros(placement.kv_tokens, bool)

    def __call__(self, chunks: Sequence[Chunk]) -> tuple[int, int]:
        """Operations, and bytes."""
        config = self._config
        layers, hidden = config.layers, config.hidden_size
        keys_and_values = 2 * config.kv_heads * config.head_size * hidden
        queries_and_out = 2 * config.heads * config.head_size * hidden
        mlp, head = config.mlp_matrices * config.mlp_size * hidden, config.vocabulary * hidden
        positions = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks])
        read = np.array([one.position for chunk in chunks for one in chunk.sampler_inputs], np.int64)

        # The last layer gives every row its key and value, and the rest only to the rows that are read.
        whole_rows = len(positions) * (layers - 1) + len(read)
        products = whole_rows * (queries_and_out + mlp * max(config.experts_per_token, 1))
        products += len(positions) * layers * keys_and_values + len(read) * head
        *earlier, last = config.windows
        seen = sum(earlier.count(window) * np.minimum(positions + 1, window).sum() for window in set(earlier))
        seen += np.minimum(read + 1, last).sum()
        operations = 2 * products + 4 * config.heads * config.head_size * int(seen)

        experts = min(config.experts, len(positions) * config.experts_per_token) or 1
        weights = layers * (keys_and_values + queries_and_out + experts * mlp) + head * bool(len(read))
        self._is_read.fill(False)
        for chunk in chunks:
            self._is_read[
                np.frombuffer(chunk.slots, np.int32)[max(0, chunk.start - min(config.windows)) :]
            ] = True
        return operations, weights * self._weight_bytes + int(
            np.count_nonzero(self._is_read)
        ) * self._kv_bytes


def measure_ceilings(
    device: torch.device, dtype: torch.dtype, threads: int, quantization: str = "none"
) -> Ceilings:
    """The best of several tries, by torch or by our own kernels: a low ceiling would flatter."""
    use_threads(threads)
    side, size = (768, 2**28) if device == CPU else (8192, 2**29)
    square, long = torch.ones(side, side, dtype=dtype, device=device), torch.ones(size // 4, device=device)
    # Without instructions for bfloat16, the fastest way to multiply it is as float32.
    widened = [square.float()] if device == CPU and dtype != torch.float32 else []
    products: list[Callable[[], object]] = [partial(torch.mm, one, one) for one in [square, *widened]]
    reads: list[Callable[[], object]] = [long.sum]
    if device == CPU and dtype != torch.float16 and (builds := runnable_builds()):
        own, kernels = CpuKernels(builds[0], dtype, quantization), CpuKernels(builds[0])
        large, row = kernels.pack(long.view(torch.bfloat16).view(-1, 1024)), torch.ones(1, 1024)
        products.append(partial(own.linear, square.float(), own.pack(square.bfloat16())))
        reads.append(lambda: kernels.linear(row, large))
    return Ceilings(2 * side**3 / _best(products, device), size / _best(reads, device))


def _best(works: list[Callable[[], object]], device: torch.device) -> float:
    def seconds(work: Callable[[], object], times: int) -> float:
        started = time.perf_counter()
        for _ in range(times):
            work()
        if device != CPU:
            torch.cuda.synchronize(device)
        return (time.perf_counter() - started) / times

    def best_of(work: Callable[[], object]) -> float:
        tries: list[float] = []
        started = time.perf_counter()
        while len(tries) < TRIES or time.perf_counter() - started < TRY_FOR_S:
            tries.append(seconds(work, 1 if device == CPU else 10))
        return min(tries)

    return min(map(best_of, works))
