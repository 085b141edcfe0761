"""Each precision against its definition, on each build: natively where the CPU can, and emulated."""

import itertools
import shutil

import pytest
import torch
from transformers import CLIPVisionConfig
from transformers.models.clip.modeling_clip import CLIPEncoderLayer

import sglang_repro as sgl
from sglang_repro.inputs import devices
from sglang_repro.inputs.devices import CPU, QUANTIZATIONS, choose_dtype
from sglang_repro.runtime.kernels import choose_kernels, cpu
from sglang_repro.runtime.kernels.agreement import require_agreement
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.kernels.formats.int8 import rotate
from sglang_repro.runtime.kernels.operands import Heads
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.models.vision_layers import replace_layers
from tests.support.arm import ARM_BUILDS, MISSING_TOOLS, arm_module
from tests.support.emulation import BUILDS, compile_module, emulated_module, imported
from tests.support.engines import greedy
from tests.support.same_bits import check_same_bits, on_threads

# Rows, inputs, outputs.
SHAPES = [(1, 1, 1), (2, 15, 7), (7, 64, 33), (13, 65, 16), (25, 130, 31), (49, 40, 70), (0, 8, 8)]
STORED = [torch.bfloat16, torch.float16, torch.float32]


def layers():
    torch.manual_seed(0)
    for (rows, inputs, outputs), stored, gated in itertools.product(SHAPES, STORED, (False, True)):
        weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(stored)
        yield torch.randn(rows, inputs), weight, torch.randn(len(weight)) if rows % 2 else None, gated


def product(kernels, x, weight, bias, gated=False):
    return kernels.linear(x, kernels.pack(weight, bias, gated=gated))


def check_float32(build):
    for layer in layers():
        torch.testing.assert_close(product(CpuKernels(build), *layer), product(Kernels(), *layer))
    check_attention(CpuKernels(build), 2e-5)
    check_vision_layer(CpuKernels(build), 2e-5)


def check_bfloat16(build):
    kernels = CpuKernels(build, torch.bfloat16)
    for x, weight, bias, gated in layers():
        rounded = x.bfloat16() if build in ("avx512_bf16", "amx") else x
        expected = product(Kernels(), rounded, weight.bfloat16(), bias)
        torch.testing.assert_close(product(kernels, x, weight, bias, gated), expected)
    check_attention(kernels, 2e-2)
    check_vision_layer(kernels, 5e-2)


def check_attention(kernels, tolerance):
    for seed, (heads, window) in enumerate(
        [((9, 3, 64), 999), ((4, 4, 6), 5), ((14, 2, 82), 40), ((2, 1, 16), 1), ((2, 1, 128), 999)]
    ):
        errors = require_agreement(kernels, Heads(*heads), seed=seed, chunks=3 + 3 * seed, window=window)
        assert errors["attention"] < tolerance
    check_same_bits(kernels, seed=1)


@torch.no_grad()
def check_vision_layer(kernels, tolerance):
    torch.manual_seed(0)
    sizes = {"hidden_size": 42, "intermediate_size": 75, "num_attention_heads": 3}
    for activation, patches in [
        ("quick_gelu", 1),
        ("quick_gelu", 37),
        ("gelu_pytorch_tanh", 50),
        ("gelu", 9),
    ]:
        layer = CLIPEncoderLayer(CLIPVisionConfig(**sizes, hidden_act=activation, attn_implementation="sdpa"))
        for parameter in layer.parameters():
            parameter.normal_(std=0.5 if parameter.ndim == 1 else 0.15)
        tiles, mask = 3 + torch.randn(2, patches, 42), (torch.arange(patches) % 4 < 3).expand(2, 1, 1, -1)
        expected = layer(tiles, mask)
        replace_layers(layer, kernels)
        assert not hasattr(layer, "mlp")
        torch.testing.assert_close(layer(tiles, mask), expected, atol=tolerance, rtol=0)


def check_int8(build):
    kernels, definition = CpuKernels(build, quantization="int8"), Kernels(quantization="int8")
    for x, weight, bias, gated in layers():
        # Few bits, so that the rotation is exact and only the last rounding can differ, at a tie.
        x, weight = (x * 64).round() / 64, (weight * 64).round() / 64
        actual, expected = (product(one, x, weight, bias, gated) for one in (kernels, definition))
        torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)
        assert not len(x) or (actual - expected).abs().median() < 2e-3
        tokens = torch.tensor([len(weight) - 1, 0])
        torch.testing.assert_close(
            kernels.pack_table(weight)[tokens], weight[tokens].float(), atol=0.01, rtol=0
        )

    # Every integer is 127 or -127: a sum in 16 bits would saturate, and a long one overflow with the offset.
    extreme = torch.eye(64)[0].repeat(1100)[None]
    signed = torch.cat([extreme, -extreme])
    torch.testing.assert_close(product(kernels, signed, signed, None), signed @ signed.T)
    odd = torch.tensor([[0.0, 0.0], [torch.nan, 1.0]])
    assert product(kernels, odd, odd, None).isnan().tolist() == [[False, True], [True, True]]

    # Pairs of inputs either side of what 16 bits can sum. A first integer of 127 makes each scale 1.
    x, weight = (
        torch.tensor(values)[torch.randint(len(values), (19, 192))]
        for values in ([-127.0, -65, -64, -1, 0, 1, 2, 64, 65, 127], [-127.0, 0, 126, 127])
    )
    x[:, 0] = weight[:, 0] = 127
    x[3, 1:] = 0
    assert torch.equal(product(kernels, rotate(x), rotate(weight), None), x @ weight.T)


def check_int4(build):
    kernels, definition = CpuKernels(build, quantization="int4"), Kernels(quantization="int4")
    for x, weight, bias, gated in layers():
        # Few bits, as above. Columns differ in size, so that some are boosted.
        x, weight = (x * 64).round() / 64, (weight * torch.rand(x.shape[1]).to(weight) * 64).round() / 64
        actual, expected = (product(one, x, weight, bias, gated) for one in (kernels, definition))
        torch.testing.assert_close(actual, expected, atol=0.15, rtol=0)  # A tie can change a group's grid.
        assert not len(x) or (actual - expected).abs().median() < 1e-3
        assert ((actual - expected).abs() > 0.02).sum() <= actual.numel() / 50

    # Groups at either end of int8, where a level could overflow its byte.
    ends = torch.cat([torch.eye(64)[::16], -torch.eye(64)[::16], torch.zeros(1, 64)])
    actual, expected = (product(one, torch.eye(64), ends, None) for one in (kernels, definition))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(actual, ends.T, atol=0.02, rtol=0)
    odd = torch.tensor([[0.0, 0.0], [torch.nan, 1.0]])
    assert product(kernels, odd, odd, None).isnan().tolist() == [[False, True], [True, True]]


def check_a_row_has_the_same_bits_in_any_batch(build):
    """The counts lie either side of a tile, of AMX's registers, of unpacking, and of broad tiles."""
    torch.manual_seed(0)
    x, weight, bias = torch.randn(70, 130), torch.randn(200, 130).bfloat16(), torch.randn(200)
    for dtype, quantization in [(torch.float32, "none"), *((torch.bfloat16, one) for one in QUANTIZATIONS)]:
        kernels = CpuKernels(build, dtype, quantization)
        with on_threads(1):
            whole = product(kernels, x, weight, bias)
        for rows, threads in [(1, 1), (2, 3), (5, 1), (7, 2), (13, 1), (24, 3), (25, 2), (33, 3)]:
            with on_threads(threads):
                assert torch.equal(product(kernels, x[-rows:], weight, bias), whole[-rows:])


CHECKS = [check_float32, check_bfloat16, check_int8, check_int4, check_a_row_has_the_same_bits_in_any_batch]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("build", runnable_builds())
def test_natively(build, check):
    check(build)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("build", [build for build in runnable_builds() if build.startswith("avx512")])
def test_broad_tiles_give_the_bits_of_the_others(build, quantization):
    """With several slices and blocks, a low last tile, an odd panel, and adapters."""
    torch.manual_seed(0)
    kernels = CpuKernels(build, quantization=quantization)
    shapes = [(64, 4200, 250, False), (67, 1100, 290, True), (269, 70, 225, False), (530, 17, 514, True)]
    for (rows, inputs, outputs, gated), stored in zip(shapes, itertools.cycle(STORED)):
        x, adapters = torch.randn(rows, inputs), torch.randint(3, (rows,), dtype=torch.int32)
        layer = kernels.pack(torch.randn(outputs, inputs).to(stored), torch.randn(outputs), gated=gated)
        factors = torch.randn(4, inputs).numpy(), torch.randn(outputs, 4).numpy()
        kernels.workspace.attach(layer.native, 1, *factors)
        results = []
        for each in rows, 50:
            for part, numbers in zip(x.split(each), adapters.split(each), strict=True):
                kernels.workspace.adapt(numbers.numpy())
                with on_threads(1 + rows // 200):
                    results.append(kernels.linear(part, layer))
        assert torch.equal(results[0], torch.cat(results[1:]))


@pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")
@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDS)
def test_emulated(build, tmp_path, monkeypatch):
    check_module(emulated_module(build, tmp_path), build, monkeypatch)


@pytest.mark.skipif(bool(MISSING_TOOLS), reason=f"needs {' and '.join(MISSING_TOOLS)}")
@pytest.mark.slow
@pytest.mark.parametrize("build", ARM_BUILDS)
def test_on_arm(build, tmp_path, monkeypatch):
    with arm_module(build, tmp_path) as module:
        assert module.runnable_builds() == ARM_BUILDS[build][2]
        check_module(module, build, monkeypatch)


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
@pytest.mark.slow
def test_built_by_clang_without_openmp(tmp_path, monkeypatch):
    module = imported(compile_module("by_clang", tmp_path, "clang++", "-O2", *native_flags()))
    assert not module.has_openmp
    check_module(module, "avx512_bf16" if "-mavx512bf16" in native_flags() else "other", monkeypatch)


def native_flags():
    """Old compilers do not know a new CPU, which rules out `-march=native`."""
    builds, wide = (
        runnable_builds(),
        ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512vnni", "-mavx512bf16"],
    )
    return ["-mavx2", "-mfma", "-mf16c"] * ("avx2" in builds) + wide * ("avx512_bf16" in builds)


def check_module(module, build, monkeypatch):
    monkeypatch.setattr(cpu, "_load", lambda _: module)
    for check in CHECKS:
        check(build)


def test_the_rotation_keeps_an_outlier_from_drowning_its_row():
    torch.manual_seed(0)
    x, weight = torch.randn(8, 576), torch.randn(64, 576)
    x[:, 5], weight[:, 5] = 200, 0
    error = (product(Kernels(quantization="int8"), x, weight, None) - x @ weight.T).std()
    unrotated = ((x * 127 / 200).round() * 200 / 127 - x) @ weight.T
    assert error < unrotated.std() / 4


def test_int4_loses_less_where_large_inputs_have_small_weights():
    torch.manual_seed(0)
    x, weight = torch.randn(8, 576), torch.randn(256, 576)

    def error():
        return (product(Kernels(quantization="int4"), x, weight, None) - x @ weight.T).norm() / (
            x.norm() * 256**0.5
        )

    even = error()
    x[:, :4] *= 30
    weight[:, :4] /= 2
    assert error() < 0.65 * even
    assert even < 0.068


@pytest.mark.parametrize("has_instructions", [False, True])
def test_auto_is_the_checkpoints_bfloat16_only_where_the_cpu_has_it(has_instructions, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_instructions)
    chosen = [choose_dtype("auto", CPU, stored) for stored in STORED]
    assert chosen == [torch.bfloat16 if has_instructions else torch.float32, torch.float32, torch.float32]
    assert choose_dtype("float32", CPU, torch.bfloat16) == torch.float32


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(
    ("settings", "most"),
    [({"dtype": "bfloat16"}, 0.1), ({"quantization": "int8"}, 0.1), ({"quantization": "int4"}, 0.6)],
)
def test_an_engine_says_its_precision_and_stays_near_float32(
    tiny_model, tiny_engine, kernels, settings, most
):
    def logprobs(engine):
        text = "The quick brown fox jumps over the lazy dog. " * 3
        reply = engine.generate(text, greedy(1), return_logprob=True, logprob_start_len=0)
        return torch.tensor([entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]])

    with sgl.Engine(tiny_model, kernels=kernels, **settings) as engine:
        info = engine.info()
        assert (info.dtype, info.details["quantization"]) == (
            "bfloat16",
            settings.get("quantization", "none"),
        )
        assert 0 < (logprobs(engine) - logprobs(tiny_engine)).abs().mean() < most


def test_int8_is_refused_on_a_gpu():
    with pytest.raises(ValueError, match="no GPU kernels"):
        choose_kernels("auto", Heads(1, 1, 2), torch.device("cuda"), torch.float16, "int8")
