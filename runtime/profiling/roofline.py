"""The least work that a forward pass needs, and the most that this machine can do in a second."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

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


Work = tuple[int, int]
"""Operations, and bytes."""


class Demand:
    """Counts the products and attention, each weight once and each cached key once. A vision tower, norms
    and sampling are left out, so the limit is if anything too strict.
    """

    def __init__(self, config: ModelConfig, placement: Placement) -> None:
        self.config, self._weight_bytes = config, placement.weight_bytes
        dtype = getattr(torch, placement.dtype)
        self.kv_bytes, self._number_bytes = config.kv_bytes_per_token(dtype), dtype.itemsize
        self._layers_with = Counter(config.caches)
        self._last_attention: tuple[object, bool, Work] = (None, False, (0, 0))

    def __call__(self, chunks: Sequence[Chunk]) -> Work:
        products, attention = self.products(chunks), self.attention(chunks, shares_prefixes=True)
        return products[0] + attention[0], products[1] + attention[1]

    def products(self, chunks: Sequence[Chunk]) -> Work:
        config = self.config
        layers, hidden = config.layers, config.hidden_size
        keys_and_values = 2 * config.kv_heads * config.head_size * hidden
        queries_and_out = 2 * config.heads * config.head_size * hidden
        mlp, head = config.mlp_matrices * config.mlp_size * hidden, config.vocabulary * hidden
        rows = sum(len(chunk.tokens) for chunk in chunks)
        read = sum(len(chunk.sampler_inputs) for chunk in chunks)

        # The last layer gives every row its key and value, and the rest only to the rows that are read.
        products = (rows * (layers - 1) + read) * (queries_and_out + mlp * max(config.experts_per_token, 1))
        products += rows * layers * keys_and_values + read * head
        experts = min(config.experts, rows * config.experts_per_token) or 1
        weights = layers * (keys_and_values + queries_and_out + experts * mlp) + head * bool(read)
        return 2 * products, int(weights * self._weight_bytes)

    def attention(self, chunks: Sequence[Chunk], *, shares_prefixes: bool) -> Work:
        """Without `shares_prefixes`, each sequence reads its whole context by itself."""
        asked, shared, work = self._last_attention
        if asked is not chunks or shared != shares_prefixes:  # The simulator and its recorder both ask.
            work = self._attention(chunks, shares_prefixes)
            self._last_attention = chunks, shares_prefixes, work
        return work

    def _attention(self, chunks: Sequence[Chunk], shares_prefixes: bool) -> Work:
        last, again = self.config.caches[-1], _keys_read_again(chunks) if shares_prefixes else 0
        read = (one.position for chunk in chunks for one in chunk.sampler_inputs)
        products, numbers = sum(min(position + 1, last.reach) for position in read) * last.head_size, 0
        for cache, layers in self._layers_with.items():
            reach = cache.reach
            pairs = sum(
                min(one.start + 1, reach)
                if len(one.tokens) == 1
                else _pairs(one.end, reach) - _pairs(one.start, reach)
                for one in chunks
            )
            products += (layers - (cache == last)) * pairs * cache.head_size
            contexts = [chunk.end - max(0, chunk.start - reach) for chunk in chunks]
            numbers += layers * max(sum(contexts) - again, *contexts) * cache.numbers_per_token
        return 4 * self.config.heads * products, numbers * self._number_bytes


def _pairs(length: int, window: int) -> int:
    """Of a query and a key that it sees, in a text of this length."""
    growing = min(length, window)
    return growing * (growing + 1) // 2 + (length - growing) * window


def _keys_read_again(chunks: Sequence[Chunk]) -> int:
    """Walks the tree that the contexts form, at a cost that does not grow with their length."""
    again, subtrees = 0, [(chunks, 0)]
    while subtrees:
        members, depth = subtrees.pop()
        branches = defaultdict(list)
        for chunk in members:
            if chunk.end > depth:
                branches[chunk.slots[depth]].append(chunk)
        for first, *others in branches.values():
            if others:
                shared = first.end
                for other in others:
                    shared = _parting(first.slots, other.slots, depth, min(shared, other.end))
                again += len(others) * (shared - depth)
                subtrees.append(([first, *others], shared))
    return again


def _parting(a: Sequence[int], b: Sequence[int], begin: int, end: int) -> int:
    """A slot lies under one prefix only, so two contexts that have parted never meet again."""
    if a[end - 1] == b[end - 1]:
        return end
    return bisect_left(range(end), True, begin, key=lambda position: a[position] != b[position])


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
