"""Transformers' own classes on our attention: equal to Transformers, or refused by name."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

import sglang_repro as sgl
from sglang_repro.runtime.kernels.cpu import runnable_builds
from tests.support.architectures import assert_right, judge_of, small_engine, write_architecture
from tests.support.checkpoints import edit_config, write_adapter
from tests.support.engines import assert_same_results, greedy
from tests.support.vision import noise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
slow = pytest.mark.slow
PROMPT = list(range(5, 35))


def on_transformers(folder, **options):
    return small_engine(folder, model_impl="transformers", **options)


def reply(engine, **options):
    return engine.generate(input_ids=PROMPT, sampling_params=greedy(4), return_logprob=True, **options)


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "is_traced"),
    [
        ("smollm3", True),
        ("olmo2", True),
        ("gemma3_text", True),
        ("gpt_neox", False),
        ("gpt_oss", False),
        pytest.param("deepseek_v3", False, marks=slow),
    ],
)
def test_a_family_without_a_file_of_ours_equals_transformers(family, is_traced, tmp_path):
    judge = write_architecture(tmp_path, family, torch.bfloat16)
    with small_engine(tmp_path) as engine:
        assert engine.info().details["model_impl"] == "transformers"
        assert engine.info().details["fused"] == (is_traced and bool(runnable_builds()))
        assert_right(engine, judge)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", ["smollm3", "gpt_neox", "gemma3_text", "gemma4_text", "gpt_oss", "deepseek_v3"]
)
def test_on_the_gpus_kernels(family, tmp_path):
    judge = write_architecture(tmp_path, family)
    with small_engine(tmp_path, kernels="triton", dtype="float32", step_tokens=20) as engine:
        assert engine.info().kernels == ("reference" if family == "gemma4_text" else "triton")
        judge.assert_greedy(PROMPT, reply(engine))


@pytest.mark.parametrize("family", ["gemma3", pytest.param("qwen3_5_moe", marks=slow)])
def test_a_multimodal_checkpoint_serves_text(family, tmp_path):
    judge = write_architecture(tmp_path, family)
    assert any("vis" in name for name in load_file(tmp_path / "model.safetensors"))
    with small_engine(tmp_path, kv_tokens=400) as engine:
        judge.assert_greedy(PROMPT, reply(engine))
        chat = engine.render_chat([{"role": "user", "content": "Hello"}], add_generation_prompt=False)
        assert chat == "<s>user: Hello</s>"
        with pytest.raises(ValueError, match="image"):
            engine.generate("See <image>", greedy(1), image_data=noise(0))


@pytest.mark.parametrize("family", ["gemma3", pytest.param("qwen3_5", marks=slow)])
def test_an_adapter_may_also_change_a_tower_that_is_not_run(family, tmp_path):
    write_architecture(base := tmp_path / "base", family)
    judge = write_adapter(adapter := tmp_path / "adapter", base, load=judge_of)
    assert any("vis" in name for name in load_file(adapter / "adapter_model.safetensors"))
    with small_engine(base, kv_tokens=400, lora_paths={"one": adapter}) as engine:
        judge.assert_greedy(PROMPT, reply(engine, lora_path="one"))
    write_adapter(adapter, base, load=judge_of, target_modules=r".*vis.*fc1")
    with pytest.raises(ValueError, match="vis"):
        small_engine(base, lora_paths={"one": adapter})


def test_auto_prefers_our_file_unless_that_refuses_a_setting(model, tiny_engine):
    assert tiny_engine.info().details["model_impl"] == "native"
    edit_config(model, hidden_act="gelu")
    with small_engine(model) as engine:
        assert engine.info().details["model_impl"] == "transformers"
        judge_of(model).assert_greedy(PROMPT, reply(engine))


def test_adapters_and_quantised_weights_work_as_in_our_file(tiny_model, tmp_path):
    judge = write_adapter(tmp_path, tiny_model)
    with on_transformers(tiny_model, lora_paths={"own": tmp_path}) as engine:
        judge.assert_greedy(PROMPT, reply(engine, lora_path="own"))
    scores = {}
    for name in ("native", "transformers"):
        with small_engine(tiny_model, model_impl=name, quantization="int8", dtype="auto") as engine:
            scored = reply(engine, logprob_start_len=0)["meta_info"]["input_token_logprobs"]
            scores[name] = [one[0] for one in scored[1:]]
    assert scores["transformers"] == pytest.approx(scores["native"], abs=0.15)


@pytest.mark.parametrize(("family", "target"), [("falcon", "dense_4h_to_h"), ("opt", "fc1")])
def test_adapters_reach_a_classs_own_linear_layer_and_one_given_flat_rows(family, target, tmp_path):
    write_architecture(tmp_path, family)
    judge = write_adapter(tmp_path / "own", tmp_path, target_modules=[target])
    with small_engine(tmp_path, lora_paths={"own": tmp_path / "own"}) as engine:
        judge.assert_greedy(PROMPT, reply(engine, lora_path="own"))


def test_an_adapter_of_a_layer_within_the_head_is_refused(tmp_path):
    write_architecture(tmp_path, "modernbert-decoder")
    write_adapter(tmp_path / "own", tmp_path)
    with pytest.raises(ValueError, match=r"targets lm_head\.dense"):
        small_engine(tmp_path, lora_paths={"own": tmp_path / "own"})


def test_a_tied_head_keeps_what_its_class_does_to_the_logits(tmp_path):
    judge = write_architecture(tmp_path, "dory", tie_word_embeddings=True)
    with small_engine(tmp_path) as engine:
        judge.assert_greedy(PROMPT, reply(engine))


def test_random_weights_are_the_same_as_in_our_file(tiny_model):
    results = []
    for name in ("native", "transformers"):
        with small_engine(tiny_model, model_impl=name, random_weights=True, dtype="float32") as engine:
            results.append([reply(engine)])
    assert_same_results(*results)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "bloom"}, "ALiBi"),
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "'conv'"),
        ({"model_type": "mamba"}, "linear_attention"),
        ({"model_type": "llama4_text"}, "attention_chunk_size"),
        ({"is_causal": False}, "not causal"),
        ({"model_type": "hrm_text"}, "not causal over the prompt"),
        ({"model_type": "paligemma"}, "not causal over the prompt"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}}, "dynamic"),
    ],
)
def test_what_paged_attention_cannot_do_is_refused_before_the_weights_are_read(changes, reason, model):
    (model / "model.safetensors").unlink()
    (model / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 2}')
    edit_config(model, **changes)
    with pytest.raises(ValueError, match=rf"model_type={changes.get('model_type', 'llama')}\).*{reason}"):
        on_transformers(model)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "would ignore, such as extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"norm.weight is \(3,\)"),
    ],
)
def test_tensors_that_do_not_fit_are_named(change, named, model):
    change(tensors := load_file(model / "model.safetensors"))
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(ValueError, match=named):
        on_transformers(model)


def change_mlp(monkeypatch, change):
    plain = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: plain(self, change(x)))


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int4"}])
def test_the_check_at_load_finds_a_little_state_that_nothing_declares(options, tiny_model, monkeypatch):
    change_mlp(monkeypatch, lambda x: x + 0.05 * torch.nn.functional.pad(x, (0, 0, 1, -1)))
    with pytest.raises(ValueError, match=r"LlamaForCausalLM.*differ from those of Transformers' own"):
        on_transformers(tiny_model, **{"dtype": "auto"} | options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_at_load_finds_a_rule_that_switches_only_in_a_long_text(dtype, tmp_path):
    """Phi-3.5-MoE's class scales all rotations by the longest text of a batch, for any scaled RoPE."""
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0, "original_max_position_embeddings": 128}
    write_architecture(tmp_path, "phimoe", rope_parameters=rope | {"short_mscale": 1.0, "long_mscale": 1.2})
    with pytest.raises(ValueError, match=r"model_type=phimoe.*change with the length"):
        small_engine(tmp_path, dtype=dtype)


def test_a_clamp_that_few_texts_reach_is_not_traced_away(tiny_model, monkeypatch):
    change_mlp(monkeypatch, lambda x: x.clamp(max=3000))
    with on_transformers(tiny_model) as engine:
        assert not engine.info().details["fused"]


def test_a_checkpoints_own_code_is_never_run(model):
    (model / "own.py").write_text("raise SystemExit")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(model, auto_map=own, attn_implementation="owner/own-kernel")
    on_transformers(model).shutdown()
    edit_config(model, model_type="own")
    with pytest.raises(ValueError, match="own code is never run"):
        sgl.Engine(model)


@slow
def test_tensor_parallelism_is_refused(tiny_model):
    with pytest.raises(ValueError, match="tp above 1 is not implemented for model_impl=transformers"):
        on_transformers(tiny_model, tp=2)
