"""What a checkpoint says of itself is honoured as Transformers honours it, or refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import sglang_repro as sgl
from sglang_repro.runtime.models import registry
from sglang_repro.runtime.models.registry import OpenedModel
from tests.support.checkpoints import edit_config, load_transformers, write_checkpoint
from tests.support.engines import greedy
from tests.support.hub import serving_hub

PROMPT = list(range(5, 45))
FULL, SLIDING = "full_attention", "sliding_attention"
RENAMED = {"model_type": "own", "architectures": ["OwnForCausalLM"]}


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 6}),
        ("mistral", {"sliding_window": 6, "layer_types": [FULL, FULL]}),
        ("mistral", {"sliding_window": 6, "layer_types": [SLIDING, FULL]}),
        ("ministral", {"sliding_window": 6, "layer_types": [FULL, SLIDING]}),
        ("qwen2", {"sliding_window": 6, "use_sliding_window": False}),
        # Keys that these families do not read.
        ("mixtral", {"sliding_window": 6, "layer_types": [FULL, SLIDING]}),
        ("llama", {"sliding_window": 6}),
        ("gpt2", {"num_key_value_heads": 2, "head_dim": 4}),
    ],
)
def test_windows_and_heads_are_those_of_transformers(family, settings, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, family, head_dim=12)
    edit_config(tmp_path, **settings)
    judge = load_transformers(tmp_path)
    monkeypatch.setitem(registry._MODELS, "own", sgl.Llama)
    for changes in [{}, RENAMED] if family.endswith("istral") else [{}]:
        edit_config(tmp_path, **changes)
        with sgl.Engine(tmp_path) as engine:
            result = engine.generate(input_ids=PROMPT, sampling_params=greedy(4), return_logprob=True)
        judge.assert_greedy(PROMPT, result)


def test_the_weights_are_those_that_the_config_names(model, tiny_engine):
    (model / "model.safetensors").rename(model / "tuned.safetensors")
    save_file({"stale": torch.ones(1)}, model / "model.safetensors")
    edit_config(model, transformers_weights="tuned.safetensors")
    with sgl.Engine(model) as engine:
        assert engine.generate("The", greedy(4))["text"] == tiny_engine.generate("The", greedy(4))["text"]


def test_only_the_models_own_head_is_taken_for_it(model, tiny_engine):
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {"mtp.lm_head.weight": -tensors["lm_head.weight"]}, model / "model.safetensors")
    with sgl.Engine(model) as engine:
        assert engine.generate("The", greedy(4))["text"] == tiny_engine.generate("The", greedy(4))["text"]


def test_tied_weights_may_be_stored_as_the_head_alone(model):
    tensors = load_file(model / "model.safetensors")
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, model / "model.safetensors")
    edit_config(model, tie_word_embeddings=True)
    with sgl.Engine(model) as engine:
        result = engine.generate(input_ids=PROMPT, sampling_params=greedy(4), return_logprob=True)
    load_transformers(model).assert_greedy(PROMPT, result)


def test_an_old_pickle_loads_with_its_masks(tmp_path):
    judge = load_transformers(write_checkpoint(tmp_path, "gpt2"))
    masks = {"bias": torch.ones(1, 1, 4, 4).tril(), "masked_bias": torch.tensor(-1e4)}
    tensors = judge.model.state_dict() | {f"transformer.h.0.attn.{name}": one for name, one in masks.items()}
    torch.save(tensors, file := tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (tmp_path / "model.safetensors").unlink()
    for name in ("native", "transformers"):
        with sgl.Engine(tmp_path, model_impl=name) as engine:
            result = engine.generate(input_ids=PROMPT, sampling_params=greedy(4), return_logprob=True)
        judge.assert_greedy(PROMPT, result)
    file.write_bytes(b"")
    with pytest.raises(ValueError, match=r"cannot read .*pytorch_model\.bin"):
        sgl.Engine(tmp_path)


def test_a_reply_ends_at_any_end_of_text_that_a_file_names(model, tiny_engine):
    output = tiny_engine.generate("The fox", greedy(6))["output_ids"]
    opened = OpenedModel(str(model))
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings["eos_token"] = opened.tokenizer.spelling()[output[3]]
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    edit_config(model, eos_token_id=[0, 1])
    assert OpenedModel(str(model)).config.eos_ids == {0, 1, 2, output[3]}
    with sgl.Engine(model) as engine:
        reply = engine.generate("The fox", {"temperature": 0, "max_new_tokens": 6})
    assert reply["output_ids"] == output[: output.index(output[3]) + 1]
    assert reply["meta_info"]["finish_reason"]["type"] == "stop"


@pytest.mark.parametrize(
    ("settings", "file", "tensor", "named"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, None, None, "GPTQ"),
        ({"quantization_config": {"quant_method": "awq"}, "model_type": "other"}, None, None, "AWQ"),
        ({"quantization_config": {"load_in_4bit": True}}, None, None, "bitsandbytes"),
        ({"quantization": {"group_size": 64, "bits": 4}}, None, None, "MLX"),
        ({}, "quantize_config.json", None, "GPTQ"),
        ({}, "quant_config.json", None, "AWQ"),
        ({}, None, "qweight", "GPTQ or AWQ"),
        ({}, None, "weight.absmax", "bitsandbytes"),
    ],
)
def test_a_quantised_checkpoint_is_refused_by_its_format(settings, file, tensor, named, model):
    edit_config(model, **settings)
    if file:
        (model / file).write_text("{}")
        (model / "model.safetensors").rename(model / "model-4bit-128g.safetensors")
    if tensor:
        tensors, at = load_file(model / "model.safetensors"), "model.layers.0.mlp.up_proj"
        tensors[f"{at}.{tensor}"] = tensors.pop(f"{at}.weight")
        save_file(tensors, model / "model.safetensors")
    with pytest.raises(ValueError, match=rf"\({named}\b.* is not implemented"):
        sgl.Engine(model)


def test_gguf_is_refused_by_its_format_wherever_it_lies(tiny_model, tmp_path, point_at):
    folder = shutil.copytree(tiny_model, tmp_path / "mirror/owner/tiny-GGUF")
    (folder / "tiny.Q4_K_M.gguf").write_bytes(b"GGUF")
    OpenedModel(str(folder)).weights()  # Beside the real weights it does no harm.
    with serving_hub(tmp_path / "mirror") as hub:
        point_at(hub.url)
        for number, gone in enumerate(("model.safetensors", "tokenizer.json", "config.json")):
            (folder / gone).unlink()
            shutil.copytree(folder, f"{folder}{number}")
            for name in (folder, folder / "tiny.Q4_K_M.gguf", f"owner/tiny-GGUF{number}"):
                with pytest.raises(ValueError, match=r"\(GGUF\) is not implemented"):
                    sgl.Engine(name)
