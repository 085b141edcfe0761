import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import sglang_repro as sgl
from tests.support.architectures import assert_right, small_engine, write_architecture
from tests.support.checkpoints import (
    edit_config,
    load_transformers,
    sentencepiece_tokenizer,
    write_checkpoint,
)
from tests.support.engines import assert_nothing_held, greedy


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


LLAMA_3_ROPE = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
FAMILIES = {
    "llama 2": {"num_key_value_heads": 6, "dtype": torch.float16, "make_tokenizer": sentencepiece_tokenizer},
    "llama 3, tied": {"tie_word_embeddings": True, **LLAMA_3_ROPE},
    "llama, biases, shards": {"attention_bias": True, "mlp_bias": True, "shard": "50KB", **rope("linear")},
    "mistral": {"family": "mistral", "sliding_window": None, "head_dim": 16, "dtype": torch.float32},
    "mistral, window": {"family": "mistral", "sliding_window": 12},
    "mixtral": {"family": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen2, yarn": {"family": "qwen2", **rope("yarn", original_max_position_embeddings=1024)},
    "qwen2, one window": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3_moe": {
        "family": "qwen3_moe",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 28,
        "norm_topk_prob": True,
    },
    "gpt2": {"family": "gpt2", "n_inner": 100, "num_key_value_heads": 6, "dtype": torch.float32},
    "qwen3": {"family": "qwen3", "head_dim": 32, "tie_word_embeddings": True, "dtype": torch.bfloat16},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_equal_transformers_cold_warm_chunked_and_under_pressure(family, tmp_path):
    judge = load_transformers(write_checkpoint(tmp_path, **FAMILIES[family]))
    rng = random.Random(0)
    stem = [rng.randrange(3, 300) for _ in range(50)]
    prompts = [stem[:shared] + [rng.randrange(3, 300) for _ in range(9)] for shared in (50, 50, 20, 0, 50)]
    # A layer that frees the keys behind its window leaves more room.
    pressure = {"kv_tokens": 105 if "one window" in family else 130, "step_tokens": 7}
    for options in ({}, pressure, {"kernels": "reference", **pressure}):
        with sgl.Engine(tmp_path, dtype="float32", model_impl="native", **options) as engine:
            for batch in (prompts[:1], prompts[:1], prompts):
                results = engine.generate(input_ids=batch, sampling_params=greedy(45), return_logprob=True)
                for prompt, result in zip(batch, results, strict=True):
                    judge.assert_greedy(prompt, result)
            if options:
                assert engine.stats()["preemptions"] > 0
                assert engine.stats()["evicted_tokens"] > 0
            assert_nothing_held(engine)


def test_experts_may_be_stored_in_two_tensors(tmp_path):
    judge = write_architecture(tmp_path, "qwen3_moe")
    judge.model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    with small_engine(tmp_path, model_impl="native") as engine:
        assert_right(engine, judge)


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "bloom", "architectures": ["BloomForCausalLM"]}, "BloomForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        (rope("longrope"), "longrope"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"intermediate_size": 64}, "gate_proj.weight is"),
        ({"num_hidden_layers": 1}, "would ignore"),
        ({"attention_bias": True}, "lacks the tensor"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model, changes, named):
    edit_config(model, **changes)
    with pytest.raises(ValueError, match=named):
        sgl.Engine(model, model_impl="native")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_or_damaged_file_is_named(model, name):
    (model / name).write_bytes((model / name).read_bytes()[:100])
    with pytest.raises(ValueError, match=name.partition(".json")[0]):
        sgl.Engine(model)
    (model / name).unlink()
    with pytest.raises(ValueError, match=f"has no {name}"):
        sgl.Engine(model)


def test_weights_that_give_nan_fail_the_request_and_not_silently(model):
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.weight"][0, 0] = torch.nan
    save_file(tensors, model / "model.safetensors")
    with sgl.Engine(model) as engine, pytest.raises(RuntimeError, match="not finite"):
        engine.generate("The fox", greedy(2))


@pytest.mark.parametrize(
    ("settings", "length"),
    [(rope("linear"), 128), (rope("yarn", original_max_position_embeddings=16), 64), (LLAMA_3_ROPE, 32)],
)
def test_scaled_rope_lengthens_the_context(settings, length, tmp_path):
    judge = load_transformers(write_checkpoint(tmp_path, max_position_embeddings=32, **settings))
    prompt = list(range(3, length))
    with sgl.Engine(tmp_path) as engine:
        result = engine.generate(input_ids=prompt, sampling_params=greedy(9), return_logprob=True)
    assert len(result["output_ids"]) == 3
    judge.assert_greedy(prompt, result)
