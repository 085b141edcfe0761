import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_repro.runtime import kernels
from sglang_repro.runtime.benchmarks import kernels as benchmark
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels.agreement import require_agreement
from sglang_repro.runtime.kernels.batch import Segment, build_batch
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.kernels.operands import Heads, PagedCache
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.scheduling.schedule_batch import Chunk

every_build = pytest.mark.parametrize("build", runnable_builds())


def assert_agree(build, compute):
    actual, expected = compute(CpuKernels(build)), compute(Kernels())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def matrix(outputs, inputs, dtype=torch.bfloat16):
    return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)


@pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")
def test_the_extension_is_built_where_there_is_a_compiler():
    # The install hides a failed build on purpose, and the tests below would then have nothing to run.
    assert "portable" in runnable_builds()


@every_build
@given(
    rows=st.sampled_from([0, 1, 2, 5, 6, 7, 12, 13, 14, 15, 25, 200]),
    inputs=st.sampled_from([1, 15, 16, 17, 100]),
    outputs=st.sampled_from([1, 7, 16, 31, 33, 130]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_products_on_awkward_shapes(build, rows, inputs, outputs, dtype, flags):
    torch.manual_seed(0)
    biased, gated = flags
    weight = matrix(outputs * (1 + gated), inputs, dtype)
    bias = torch.randn(len(weight)) if biased else None
    x = torch.randn(rows, inputs) * 3
    assert_agree(build, lambda k: k.linear(x, k.pack(weight, bias, gated=gated)))


@every_build
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_weight_widens_exactly(build, dtype):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    cpu = CpuKernels(build)
    widened = cpu.linear(torch.ones(1, 1), cpu.pack(weight))
    torch.testing.assert_close(widened, weight.float().T, atol=0, rtol=0, equal_nan=True)


@every_build
def test_a_rows_product_does_not_depend_on_its_batch(build):
    cpu = CpuKernels(build)
    layer, x = cpu.pack(matrix(70, 300)), torch.randn(41, 300)
    assert torch.equal(cpu.linear(x, layer), torch.cat([cpu.linear(row[None], layer) for row in x]))


@every_build
@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**32),
    heads=st.sampled_from([(1, 1), (4, 4), (9, 3), (14, 2), (52, 1)]),
    size=st.sampled_from([2, 6, 16, 64, 82, 128]),
    window=st.sampled_from([1, 5, 40, 10_000]),
    head_norms=st.booleans(),
    share=st.booleans(),
    odd=st.booleans(),
)
def test_attention_on_ragged_batches_and_deep_trees(build, seed, heads, size, window, head_norms, share, odd):
    settings = {"window": window, "head_norms": head_norms, "share_prefixes": share, "odd_scoring": odd}
    errors = require_agreement(
        CpuKernels(build), Heads(*heads, size), seed=seed, chunks=1 + seed % 14, recurrent=False, **settings
    )
    assert errors["attention"] < 2e-5


def test_the_check_catches_a_kernel_that_is_slightly_wrong():
    class ShortSighted(Kernels):
        def attention(self, q, k, v, cache, scoring):
            return super().attention(q, k, v, cache._replace(window=cache.window - 1), scoring)

    with pytest.raises(ArithmeticError, match="attention is off the reference"):
        require_agreement(ShortSighted(), Heads(4, 2, 16), window=40)


def test_a_shared_prefix_is_one_segment_at_every_depth():
    trunk, left, right = list(range(100)), list(range(100, 150)), list(range(150, 155))
    contexts = [trunk + branch + [200 + n] for n, branch in enumerate([left, right, left, right])]
    chunks = [Chunk([0], len(slots) - 1, slot_array(slots), len(slots) - 1) for slots in contexts]
    segments = map(Segment._make, build_batch(chunks, share_prefixes=True).segments)
    shared = [
        (s.row_end - s.row_begin, s.key_begin, s.key_end) for s in segments if s.row_end > s.row_begin + 1
    ]
    assert shared == [(4, 0, 100), (2, 100, 150)]  # The short branch is not worth a segment.
    assert len(build_batch(chunks, share_prefixes=False).segments) == 4


@every_build
def test_wrong_shapes_and_slots_are_refused_before_memory_is_touched(build):
    cpu = CpuKernels(build)
    with pytest.raises(ValueError, match="shapes"):
        cpu.linear(torch.zeros(2, 9), cpu.pack(matrix(4, 8)))
    batch = build_batch([Chunk([0], 0, slot_array([5]), 0)], share_prefixes=True)
    with pytest.raises(ValueError, match="outside the pool"):
        cpu.attention(*torch.zeros(3, 1, 1, 4), PagedCache(torch.zeros(2, 1, 5, 4), cpu.plan(batch), 9))


def test_without_the_extension_auto_says_that_it_is_slow_and_cpu_is_refused(monkeypatch):
    monkeypatch.setattr(kernels, "runnable_builds", list)
    chosen, warnings = kernels.choose_kernels("auto", Heads(1, 1, 2))
    assert chosen.name == "reference"
    assert "slow path" in warnings[0]
    with pytest.raises(ValueError, match="not built"):
        kernels.choose_kernels("cpu", Heads(1, 1, 2))


@pytest.mark.skipif(not runnable_builds(), reason="the extension is not built")
def test_the_benchmark_prints_a_line_for_each_row_count(monkeypatch, capsys):
    monkeypatch.setitem(benchmark.SHAPES, "smollm2-135m", (2, [(64, 32)]))
    benchmark.main(["--rows", "1", "7", "--rounds", "1"])
    assert sum("x " in line and "│" in line for line in capsys.readouterr().out.splitlines()) == 2
