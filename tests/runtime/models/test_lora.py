"""Adapters that PEFT made, against PEFT's merged models."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import sglang_repro as sgl
from sglang_repro.protocol import Origin, ScoreRequest
from sglang_repro.runtime.kernels.cpu import runnable_builds
from sglang_repro.runtime.models import registry
from tests.support.checkpoints import SMOLLM2, load_transformers, write_adapter, write_checkpoint
from tests.support.engines import assert_nothing_held, assert_same_results, greedy
from tests.support.hub import serving_hub

PROMPT = "The quick brown fox jumps over the lazy dog, and then"
KINDS = {
    "all": {"r": 5, "lora_alpha": 10},
    "some": {
        "r": 18,
        "use_rslora": True,
        "target_modules": ["v_proj", "up_proj"],
        "layers_to_transform": [1],
    },
    "uneven": {"r": 2, "rank_pattern": {"k_proj": 7}, "alpha_pattern": {r"layers\.0\.mlp\.down_proj": 1}},
}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    judges = {name: write_adapter(folder / name, tiny_model, len(name), **KINDS[name]) for name in KINDS}
    return {name: folder / name for name in KINDS}, judges | {None: load_transformers(tiny_model)}


def assert_merged(engine, judges, prompt=PROMPT, copies=1):
    names = list(judges) * copies
    prompts = [prompt + " the" * (number // len(judges)) for number in range(len(names))]
    results = engine.generate(prompts, greedy(6), lora_path=names, return_logprob=True)
    for name, text, result in zip(names, prompts, results, strict=True):
        judges[name].assert_greedy(judges[name].tokenizer.encode(text), result)
    assert len({one["meta_info"]["output_token_logprobs"][0] for one in results}) == len(names)
    return results


@pytest.mark.parametrize("build", ["reference", *runnable_builds()])
def test_each_row_of_a_mixed_batch_equals_its_merged_model(build, tiny_model, adapters, monkeypatch):
    monkeypatch.setattr("sglang_repro.runtime.kernels.runnable_builds", lambda: [build])
    kernels = "reference" if build == "reference" else "cpu"
    with sgl.Engine(tiny_model, lora_paths=adapters[0], kernels=kernels) as engine:
        assert engine.info().details["instructions"] == (build if kernels == "cpu" else None)
        assert engine.info().details["fused"] == (kernels == "cpu")
        assert_merged(engine, adapters[1], copies=3)
        assert engine.stats()["forward_passes"] == 6


@pytest.mark.skipif(not runnable_builds(), reason="the extension is not built")
@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}])
def test_adapters_apply_at_lower_precision(settings, tiny_model, adapters):
    with sgl.Engine(tiny_model, lora_paths=adapters[0], **settings) as engine:
        result = engine.generate(PROMPT, greedy(0), lora_path="all", return_logprob=True)
    ours, ids, _ = zip(*result["meta_info"]["input_token_logprobs"], strict=True)
    adapted, base = (
        (
            adapters[1][name].logprobs(ids, len(ids))[range(len(ids) - 1), ids[1:]] - torch.tensor(ours[1:])
        ).abs()
        for name in ("all", None)
    )
    assert adapted.mean() < base.mean() / 4


def test_no_kv_crosses_between_adapters_or_salts(tiny_model, adapters):
    keys = [(None, None), ("all", None), ("some", None), (None, "all"), (None, "b"), ("all", "b"), (None, "")]
    with sgl.Engine(tiny_model, lora_paths=adapters[0]) as engine:
        for is_warm in (False, True):
            for name, salt in keys:
                meta = engine.generate(PROMPT, greedy(2), lora_path=name, cache_salt=salt)["meta_info"]
                assert meta["cached_tokens"] == (meta["prompt_tokens"] - 1) * is_warm
        scores = engine.submit_score(
            ScoreRequest(PROMPT, (" the", " a"), origin=Origin(lora_path="uneven"))
        ).result()
        entry = scores.options[0].logprobs[0]
        expected = adapters[1]["uneven"].logprobs(list(scores.context_ids), 1)[0, entry.token]
        assert entry.logprob == pytest.approx(float(expected), abs=1e-3)
        for bad, problem in (
            ("other", "no adapter 'other'.*all, some"),
            (["all"] * 2, "2 entries"),
            (3, "string"),
        ):
            with pytest.raises(ValueError, match=problem):
                engine.generate(PROMPT, greedy(2), lora_path=bad)
        assert_nothing_held(engine)


@pytest.mark.parametrize("settings", [{"kv_tokens": 60, "step_tokens": 7}, {"draft": "lookup"}])
def test_adapters_hold_under_preemption_and_drafting(settings, tiny_model, adapters):
    with sgl.Engine(tiny_model, lora_paths=adapters[0], **settings) as engine:
        results = engine.generate([PROMPT] * 2, greedy(40), lora_path=["all", "some"], return_logprob=True)
        assert engine.stats()["drafted_tokens" if "draft" in settings else "evicted_tokens"]
    for name, result in zip(["all", "some"], results, strict=True):
        adapters[1][name].assert_greedy(adapters[1][name].tokenizer.encode(PROMPT), result)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_layer_norms_fused_projections_and_experts(family, tmp_path):
    base = write_checkpoint(tmp_path / "base", family, num_key_value_heads=6)
    targets = "all-linear" if family == "gpt2" else ["q_proj", "o_proj"]
    judges = {
        "one": write_adapter(tmp_path / "one", base, target_modules=targets),
        None: load_transformers(base),
    }
    with sgl.Engine(base, lora_paths={"one": tmp_path / "one"}) as engine:
        assert engine.info().details["fused"] == bool(runnable_builds())
        assert_merged(engine, judges)


class Split(sgl.Llama):
    def mlp(self, x, layer):
        return super().mlp(x.clone(), layer)


class Unrecorded(sgl.Llama):
    def mlp(self, x, layer):
        return super().mlp(x[: len(x)], layer)


@pytest.mark.parametrize("cls", [Split, Unrecorded])
def test_adapters_apply_to_a_model_that_is_not_one_call(cls, tiny_model, adapters, monkeypatch):
    monkeypatch.setitem(registry._MODELS, "llama", cls)
    with sgl.Engine(tiny_model, lora_paths=adapters[0]) as engine:
        assert not engine.info().details["fused"]
        assert_merged(engine, adapters[1])


def test_an_adapter_loads_from_the_hub_and_from_a_pickle(tiny_model, adapters, tmp_path, point_at):
    folder = shutil.copytree(adapters[0]["all"], tmp_path / "mirror/owner/adapter")
    tensors = load_file(folder / "adapter_model.safetensors")
    torch.save({name: one.requires_grad_() for name, one in tensors.items()}, folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    with serving_hub(tmp_path / "mirror") as hub:
        point_at(hub.url)
        with sgl.Engine(tiny_model, lora_paths={"all": "owner/adapter"}) as engine:
            assert_merged(engine, {"all": adapters[1]["all"]})
        with pytest.raises(ValueError, match="adapter 'owner/other'"):
            sgl.Engine(tiny_model, lora_paths={"all": "owner/other"})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
    ],
)
def test_what_we_would_get_wrong_is_refused_by_name(settings, named, tiny_model, tmp_path):
    write_adapter(tmp_path, tiny_model, **settings)
    with pytest.raises(ValueError, match=named):
        sgl.Engine(tiny_model, lora_paths={"one": tmp_path})


AT = "base_model.model.model.layers.0.mlp.up_proj.lora_"
OTHER = AT.replace("layers.0", "layers.7")


@pytest.mark.parametrize(
    ("settings", "tensors", "problem"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"not_invented_yet": 1}, {}, "not_invented_yet"),
        ({"r": 4}, {}, "of rank 4"),
        ({"lora_alpha": None}, {}, "lora_alpha"),
        ({}, {AT + "A.weight": torch.ones(5, 9)}, "for another model"),
        ({}, {AT + "A.weight": torch.full((5, 72), torch.nan)}, "not finite"),
        ({}, {OTHER + "A.weight": torch.ones(5, 9), OTHER + "B.weight": torch.ones(9, 5)}, "layers.7"),
    ],
)
def test_a_damaged_or_foreign_adapter_is_refused(settings, tensors, problem, tiny_model, adapters, tmp_path):
    source = adapters[0]["all"]
    config = json.loads((source / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(
        load_file(source / "adapter_model.safetensors") | tensors, tmp_path / "adapter_model.safetensors"
    )
    with pytest.raises(ValueError, match=problem):
        sgl.Engine(tiny_model, lora_paths={"one": tmp_path})


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"tp": 3}, {"replicas": 2}])
def test_adapters_and_sessions_on_ranks_and_replicas(settings, tiny_model, adapters):
    with sgl.Engine(tiny_model, lora_paths=adapters[0], **settings) as engine:
        assert_merged(engine, adapters[1])
        turn = {"session_params": {"id": engine.open_session()}, "lora_path": "all", "return_logprob": True}
        first, second = (engine.generate(text, greedy(3), **turn) for text in (PROMPT, " and"))
        whole = PROMPT + first["text"] + " and"
        assert_same_results(
            [second], [engine.generate(whole, greedy(3), lora_path="all", return_logprob=True)]
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("model", [SMOLLM2, "openai-community/gpt2"])
def test_on_real_weights(model, tmp_path):
    judges = {
        name: write_adapter(
            tmp_path / name, model, len(name), 0.02, r=16, lora_alpha=32, target_modules=targets
        )
        for name, targets in (("all", "all-linear"), ("default", None))
    }
    with sgl.Engine(model, dtype="float32", lora_paths={name: tmp_path / name for name in judges}) as engine:
        assert_merged(engine, judges | {None: load_transformers(model)}, copies=2)
