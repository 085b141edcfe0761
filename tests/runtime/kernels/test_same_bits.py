"""A row's attention does not depend on its batch, its chunk, the prefixes it shares, or the threads."""

import pytest
import torch

from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels.batch import build_batch
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.kernels.operands import PagedCache, Scoring
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.scheduling.schedule_batch import Chunk
from tests.support.same_bits import check_same_bits

every_build = pytest.mark.parametrize("build", runnable_builds())


@every_build
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_gives_a_row_the_bits_that_it_has_alone(build, dtype):
    for seed in range(10 if build == runnable_builds()[0] else 2):
        check_same_bits(CpuKernels(build, dtype), seed)


@pytest.mark.parametrize("build", ["reference", *runnable_builds()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [1, 6, 7, 130])
def test_a_window_layer_follows_its_places_and_reads_nothing_behind_its_window(build, dtype, window):
    torch.manual_seed(0)
    ops = Kernels(dtype=dtype) if build == "reference" else CpuKernels(build, dtype)
    ends = [(600, 1), (601, 1), (590, 30), (641, 3)]
    contexts = [[*range(530), *range(1000 * n, 1000 * n + end - 530)] for n, (end, _) in enumerate(ends, 1)]
    chunks = [
        Chunk([0] * rows, end - rows, slot_array(slots), end - rows)
        for slots, (end, rows) in zip(contexts, ends, strict=True)
    ]
    plan, qkv = ops.plan(build_batch(chunks, share_prefixes=True)), torch.randn(3, 35, 2, 8)
    pool = torch.randn(2, 2, 5000, 8).to(dtype)
    read = sorted({slot for chunk in chunks for slot in chunk.slots[chunk.start + 1 - window :]})
    places = torch.zeros(5000, dtype=torch.int32)
    places[read] = torch.randperm(len(read), dtype=torch.int32) + 1
    placed = torch.full((2, 2, len(read) + 1, 8), torch.nan, dtype=dtype)
    placed[:, :, places[read]] = pool[:, :, read]

    actual = ops.attention(*qkv, PagedCache(placed, plan, window, places=places))
    assert torch.equal(actual, ops.attention(*qkv, PagedCache(pool, plan, window)))
    assert torch.equal(placed[:, :, places[read]], pool[:, :, read])
    if build != "reference":
        with pytest.raises(ValueError, match="outside the pool"):
            ops.attention(*qkv, PagedCache(placed, plan, window, places=places + 1))


@every_build
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("scale", "sink"), [(1e4, 0), (1, 200), (1, -200), (1e-9, 0)])
def test_extreme_scores_and_sinks_stay_right(build, rows, scale, sink):
    torch.manual_seed(0)
    batch = build_batch([Chunk([0] * rows, 600, slot_array(range(600 + rows)), 600)], share_prefixes=False)
    qkv, pool = torch.randn(3, rows, 1, 4), torch.randn(2, 1, 640, 4)
    scoring = Scoring(scale, None, torch.tensor([float(sink)]))
    actual, expected = (
        ops.attention(*qkv, PagedCache(pool, ops.plan(batch), 999), scoring)
        for ops in (CpuKernels(build), Kernels())
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
