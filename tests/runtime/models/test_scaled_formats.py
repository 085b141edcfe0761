"""fp8 and mxfp4 checkpoints give what their numbers, times their scales, give in float32."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import sglang_repro as sgl
from tests.support.architectures import judge_of, small_engine, write_architecture
from tests.support.checkpoints import edit_config
from tests.support.engines import greedy

PROMPT = list(range(5, 35))
WHOLE, ROW, BLOCK = (10**6, 10**6), (1, 10**6), (16, 20)  # The last divides no matrix.
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def compressed(**scheme):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, **scheme}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


# The settings, the name of a scale, and the block that shares it.
FP8 = {
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale", WHOLE),
    "channel": (compressed(strategy="channel"), "weight_scale", ROW),
    "block": ({"quant_method": "fp8", "weight_block_size": BLOCK}, "weight_scale_inv", BLOCK),
    "compressed block": (compressed(strategy="block", block_structure=BLOCK), "weight_scale", BLOCK),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", WHOLE),
}


def rewrite(folder, tensors):
    save_file({name: one.contiguous() for name, one in tensors.items()}, folder / "model.safetensors")


def to_fp8(folder, kind):
    """Every scale differs from the others. Returns the judge, whose weights have them multiplied in."""
    settings, scale_name, (rows, columns) = FP8[kind]
    wide, narrow = load_file(folder / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in wide.items():
        if name.endswith("proj.weight"):
            scales = (torch.rand(-(-len(weight) // rows), -(-weight.shape[1] // columns)) * 3 + 1) / 400
            each = scales[torch.arange(len(weight)) // rows][:, torch.arange(weight.shape[1]) // columns]
            narrow[name] = (weight / each).to(torch.float8_e4m3fn)
            narrow[name.replace("weight", scale_name)] = scales.squeeze() if scales.numel() == 1 else scales
            narrow[name.replace("weight", "input_scale")] = torch.tensor(0.1)
            wide[name] = narrow[name].float() * each
    rewrite(folder, wide)
    judge = judge_of(shutil.copytree(folder, folder / "wide"))
    rewrite(folder, wide | narrow)
    edit_config(folder, quantization_config=settings)
    return judge


def assert_equal(folder, judge, model_impl):
    with small_engine(folder, model_impl=model_impl, dtype="float32") as engine:
        result = engine.generate(input_ids=PROMPT, sampling_params=greedy(4), return_logprob=True)
    judge.assert_greedy(PROMPT, result)


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize("kind", FP8)
def test_queries_keys_and_values_keep_their_own_scales_when_fused(kind, model):
    assert_equal(model, to_fp8(model, kind), "native")


@pytest.mark.parametrize(("family", "kind"), [("phi3", "tensor"), ("qwen3_moe", "block")])
def test_a_matrix_that_is_stored_fused_and_experts_that_get_fused(family, kind, tmp_path):
    write_architecture(tmp_path, family)
    assert_equal(tmp_path, to_fp8(tmp_path, kind), "transformers")


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{Q_PROJ}_scale": None}, f"lacks the scales of its fp8 tensor {Q_PROJ}"),
        ({f"{Q_PROJ}_scale": torch.ones(3)}, r"scales of \(3,\) fit neither"),
        ({Q_PROJ: torch.ones(72, 72, dtype=torch.int8)}, "scales beside weights that are not fp8"),
    ],
)
def test_no_scale_is_dropped_or_guessed(changes, named, model_impl, model):
    to_fp8(model, "tensor")
    tensors = load_file(model / "model.safetensors") | changes
    rewrite(model, {name: one for name, one in tensors.items() if one is not None})
    with pytest.raises(ValueError, match=named):
        sgl.Engine(model, model_impl=model_impl)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (compressed(type="int"), "compressed-tensors int8"),
        (compressed(num_bits=4), "compressed-tensors float4"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "compressed-tensors with transforms"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt NVFP4"),
    ],
)
def test_the_same_tools_other_formats_are_refused_by_name(settings, named, model):
    edit_config(model, quantization_config=settings)
    with pytest.raises(ValueError, match=rf"\({named}, by its quantization_config\) is not implemented"):
        sgl.Engine(model)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    write_architecture(tmp_path, "gpt_oss", intermediate_size=64, num_hidden_layers=2)
    wide, narrow = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in wide if name.endswith("_proj")]:
        experts, inputs, outputs = wide[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        narrow |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert len(narrow) == 8
    rewrite(tmp_path, wide)
    judge = judge_of(shutil.copytree(tmp_path, tmp_path / "wide"))
    rewrite(tmp_path, {name: one for name, one in wide.items() if not name.endswith("_proj")} | narrow)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_equal(tmp_path, judge, "auto")
