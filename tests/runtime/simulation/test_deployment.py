import json

import pandas as pd
import pytest

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.engine_rules import ENGINES
from sglang_repro.inputs.layer_cache import FullCache, LatentCache, LayerCache, StateCache, WindowCache
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, SamplerInput
from sglang_repro.runtime.simulation.deployment import deploy
from sglang_repro.runtime.simulation.engine import SimulatedEngine

LLAMA_8B = {
    **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    "max_position_embeddings": 8192,
}
# In billions, as their makers give them, without a vision tower or layers that draft.
PUBLISHED = {
    **{
        "DeepSeek-V3": 671,
        "GLM-5": 744,
        "Kimi-K2-Instruct": 1026,
        "Llama-3.1-405B": 406,
        "MiniMax-M2.5": 229,
    },
    **{"Nemotron-3-Nano-30B-A3B-BF16": 31.6, "Nemotron-H-56B-Base-8K": 56, "Qwen3-235B-A22B": 235},
    **{"Qwen3.5-397B-A17B": 397, "gemma-4-26B-A4B": 25.2, "gpt-oss-120b": 117, "Mixtral-8x7B-v0.1": 46.7},
}


@pytest.fixture
def config_of(tmp_path):
    def read(raw):
        (tmp_path / "config.json").write_text(json.dumps(raw))
        return ModelConfig.of(Checkpoint(str(tmp_path)))

    return read


def step_seconds(deployment, sequences=1, tokens=1, start=1000):
    read = [SamplerInput(start + tokens - 1)]
    return deployment.cost.seconds(
        [Chunk([0] * tokens, start, slot_array([n]), 0, read) for n in range(sequences)]
    )


@pytest.mark.parametrize(
    ("raw", "kinds"),
    [
        ({"model_type": "gpt_oss"}, {FullCache(8, 64), WindowCache(8, 64, 128)}),
        ({"model_type": "deepseek_v3"}, {LatentCache(576)}),
        ({"model_type": "of_its_own", "kv_lora_rank": 256}, {LatentCache(320)}),
        ({"model_type": "qwen3_5_text"}, {FullCache(4, 256), StateCache(((3, 8192), (32, 128, 128)))}),
        (
            {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*"},
            {FullCache(8, 128), LayerCache(), StateCache(((3, 10240), (128, 128, 64)))},
        ),
    ],
    ids=lambda raw: raw["model_type"] if isinstance(raw, dict) else "",
)
def test_each_kind_of_layer_is_read_from_its_config_and_has_a_cost(config_of, raw, kinds):
    config = config_of(raw)
    assert set(config.caches) == kinds
    deployment = deploy(config, "b200", tp=8, quantization="fp8")
    assert step_seconds(deployment) < step_seconds(deployment, 256) < step_seconds(deployment, 4, 8192)


def test_fewer_bytes_and_more_ranks_are_quicker_and_leave_a_larger_pool(config_of):
    config = config_of(LLAMA_8B)
    plain = deploy(config, "h100")
    assert 1 < step_seconds(plain) / (15e9 / 3.35e12) < 2  # It reads the weights once.
    for settings in {"quantization": "fp8"}, {"quantization": "mxfp4"}, {"kv_dtype": "fp8"}, {"tp": 2}:
        other = deploy(config, "h100", **settings)
        assert step_seconds(other, 32, start=4000) < 0.9 * step_seconds(plain, 32, start=4000), settings
        assert other.kv_tokens > 1.1 * plain.kv_tokens


def test_the_configs_own_quantization_is_the_default(config_of):
    config = config_of(
        LLAMA_8B | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128] * 2}}
    )
    chosen = [
        deploy(config, "h100", **one).placement.details["quantization"]
        for one in ({}, {"quantization": "none"})
    ]
    assert chosen == ["fp8_block", "none"]


def test_an_engine_chooses_by_the_card_unless_it_is_told(config_of):
    config = config_of(LLAMA_8B)
    cases = ("h100", None), ("a100", None), ("a100", 8192), ("b200", None)
    budgets = [
        deploy(config, card, engine="vllm", step_tokens=told).options.step_tokens for card, told in cases
    ]
    assert budgets == [8192, 2048, 8192, 16384]
    assert len({step_seconds(deploy(config, "h100", engine=engine)) for engine in ENGINES}) >= 4


def test_a_result_has_the_error_of_its_kind_or_says_that_there_is_none(config_of):
    checked, unchecked = (
        deploy(config_of(LLAMA_8B), card, engine="vllm").placement for card in ("h100", "a10g")
    )
    error = checked.details["simulation_error"]
    assert f"On {error['cases']} real runs of dense models on the h100" in checked.warnings[0]
    assert f"{error['ttft']:.0%} for the first" in checked.warnings[0]
    assert unchecked.details["simulation_error"] is None
    assert "never checked" in unchecked.warnings[0]
    assert "borrows the constants of a100" in unchecked.warnings[0]


@pytest.mark.parametrize(
    ("raw", "settings", "cause"),
    [
        ({}, {"hardware": "h1000"}, "hardware=h1000 is not known"),
        ({}, {"quantization": "fp3"}, "quantization=fp3 is not known"),
        ({}, {"kv_dtype": "int4"}, "kv_dtype=int4 is not known"),
        ({}, {"engine": "vllm", "tp": 3}, "does not divide the model's 32 heads"),
        ({}, {"tp": 2, "ep": 2}, "has 0 experts"),
        ({}, {"engine": "vllm", "kv_tokens": 10**7}, "kv_tokens=10000000 does not fit"),
        ({}, {"hardware": "this_machine", "kv_dtype": "fp8"}, "only on a GPU"),
        ({"num_hidden_layers": 320}, {}, "the weights need 141.7 GB"),
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "no costs for aqlm"),
        ({"model_type": "qwen3", "layer_types": ["hybrid"] * 32}, {}, "layers of the kind 'hybrid'"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(config_of, raw, settings, cause):
    with pytest.raises(ValueError, match=cause):
        deploy(config_of(LLAMA_8B | raw), **{"hardware": "h100"} | settings)


def test_a_config_alone_serves_text_with_a_borrowed_tokenizer(config_of, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("sglang_repro.runtime.simulation.model.DEFAULT_MODEL", str(tiny_model))
    config_of({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}})
    with SimulatedEngine(tmp_path, "h200", engine="vllm", kv_tokens=4096) as engine:
        assert engine.generate("Hi " * 200, {"max_new_tokens": 30})["meta_info"]["completion_tokens"] == 30
        assert "has no tokenizer" in engine.info().warnings[1]


def test_a_run_says_when_it_needs_more_of_the_card_than_the_engine_would_take(tiny_model):
    shape = {"hidden_size": 3072, "intermediate_size": 37800, "num_hidden_layers": 110}  # 77 GB.
    with SimulatedEngine(tiny_model, "h100", engine="vllm", shape=shape) as engine:
        assert "mem_fraction_static is 0.95" in engine.info().warnings[1]
    with pytest.raises(ValueError, match="does not fit"):
        SimulatedEngine(tiny_model, "h100", engine="vllm", shape=shape, mem_fraction_static=0.9)


def test_every_real_config_has_its_published_size_and_a_cost(data_dir):
    for folder in (data_dir / "gpu/configs").iterdir():
        config = ModelConfig.of(Checkpoint(str(folder)))
        if folder.name in PUBLISHED:
            assert config.parameters / 1e9 == pytest.approx(PUBLISHED[folder.name], rel=0.01), folder.name
        assert 1e-3 < step_seconds(deploy(config, "b200", tp=8, quantization="fp8")) < 0.05, folder.name


def test_the_pool_is_within_five_per_cent_of_what_vllm_reported(data_dir):
    pools = pd.read_csv(data_dir / "gpu/kv_pools.csv").dropna(subset="model").query("pp == 1")
    assert len(pools) > 25
    for row in pools.itertuples():
        deployment = deploy(
            ModelConfig.of(Checkpoint(str(data_dir / "gpu/configs" / row.model))),
            row.hardware,
            **{"engine": "vllm", "tp": row.tp, "mem_fraction_static": row.memory_share},
            dtype="float32" if row.weights == "float32" else "auto",
            quantization="none" if "float" in row.weights else row.weights,
            kv_dtype="fp8" if row.kv_dtype == "fp8" else "auto",
        )
        assert deployment.kv_tokens == pytest.approx(row.tokens, rel=0.05), row.checkpoint


@pytest.mark.parametrize(("engine", "frees"), [("sglang", False), ("vllm", True)])
def test_our_engine_keeps_whole_windows_where_layers_differ_in_shape(config_of, engine, frees):
    config = config_of({"model_type": "gemma4_text"})
    assert len({cache.pool_shape(1) for cache in config.caches if isinstance(cache, FullCache)}) > 1
    assert bool(deploy(config, "h100", engine=engine).placement.layout.window) == frees
