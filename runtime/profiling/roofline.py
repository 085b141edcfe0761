"""The least work that a forward pass needs, and the most that this machine can do in a second."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

from sglang_repro.inputs.devices import CPU
from sglang_repro.inputs.mixers import pairs_within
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
    """Counts the products and attention, each weight once and each cached key once. Norms and sampling are
    left out, so the limit is if anything too strict. The recorder adds what a vision tower does.
    """

    def __init__(
        self, config: ModelConfig, placement: Placement, kv_number_bytes: float | None = None
    ) -> None:
        self.config, self._weight_bytes = config, placement.weight_bytes
        self._number_bytes = kv_number_bytes or getattr(torch, placement.dtype).itemsize
        self.kv_bytes = self._number_bytes * sum(cache.numbers_per_token for cache in config.caches)
        self._layers_with = Counter(mixer for mixer in config.mixers if mixer.cache.reach)
        self._state_bytes = sum(cache.state_bytes for cache in config.caches)
        self._dense, self._expert = config.dense_parameters, config.expert_layers * config.expert_parameters
        self._last_shared: tuple[object, int] = None, 0

    def __call__(self, chunks: Sequence[Chunk]) -> Work:
        products, attention = self.products(chunks), self.attention(chunks, shares_prefixes=True)
        return products[0] + attention[0], products[1] + attention[1]

    def held_bytes(self, start: int, end: int) -> float:
        """Of the cache that a sequence needs at `end`, what was written since `start`."""
        numbers = sum(min(end - start, cache.reach) * cache.numbers_per_token for cache in self.config.caches)
        return numbers * self._number_bytes + self._state_bytes

    def products(self, chunks: Sequence[Chunk]) -> Work:
        config = self.config
        each = self._dense + self._expert * config.experts_per_token
        head = config.vocabulary * config.hidden_size
        rows = sum(len(chunk.tokens) for chunk in chunks)
        read = sum(len(chunk.sampler_inputs) for chunk in chunks)

        # The last layer gives every row its key and value, and the rest only to the rows that are read.
        spared = each // config.layers - config.caches[-1].numbers_per_token * config.hidden_size
        products = rows * each - (rows - read) * spared + read * head
        experts = min(config.experts, rows * config.experts_per_token)
        weights = self._dense + experts * self._expert + head * bool(read)
        return 2 * products, int(weights * self._weight_bytes)

    def attention(self, chunks: Sequence[Chunk], *, shares_prefixes: bool) -> Work:
        """Without `shares_prefixes`, each sequence reads its whole context by itself."""
        last, again = self.config.mixers[-1], self.shared_keys(chunks) if shares_prefixes else 0
        products = numbers = 0
        for mixer, layers in self._layers_with.items():
            reach = mixer.cache.reach
            pairs = sum(
                min(one.start + 1, reach)
                if len(one.tokens) == 1
                else pairs_within(one.end, reach) - pairs_within(one.start, reach)
                for one in chunks
            )
            read = (min(one.position + 1, reach) for chunk in chunks for one in chunk.sampler_inputs)
            pairs = layers * pairs if mixer != last else (layers - 1) * pairs + sum(read)
            products += pairs * mixer.heads * mixer.head_size
            contexts = [len(one.tokens) + (one.start if one.start < reach else reach) for one in chunks]
            numbers += layers * max(sum(contexts) - again, *contexts) * mixer.cache.numbers_per_token
        return 4 * products, int(numbers * self._number_bytes) + 2 * len(chunks) * self._state_bytes

    def shared_keys(self, chunks: Sequence[Chunk]) -> int:
        if self._last_shared[0] is not chunks:  # The simulator and its recorder both ask.
            self._last_shared = chunks, _keys_read_again(chunks)
        return self._last_shared[1]


def _keys_read_again(chunks: Sequence[Chunk]) -> int:
    """Walks the tree that the contexts form, at a cost that does not grow with their length."""
    again, subtrees = 0, [([chunk.slots for chunk in chunks], 0)]
    while subtrees:
        members, depth = subtrees.pop()
        branches = defaultdict(list)
        for slots in members:
            if len(slots) > depth:
                branches[slots[depth]].append(slots)
        for first, *others in branches.values():
            if others:
                shared = len(first)
                for other in others:
                    shared = _parting(first, other, depth, min(shared, len(other)))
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
