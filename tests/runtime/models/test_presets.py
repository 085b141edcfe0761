from importlib import resources

import pytest
import yaml

import sglang_repro as sgl
from sglang_repro.runtime.models.registry import OpenedModel
from tests.support.commands import call, read_result
from tests.support.engines import greedy
from tests.support.vision import noise

BILLIONS = {
    "llama-2-7b": 6.7,
    "llama-2-70b": 69,
    "mixtral-8x7b": 46.7,
    "llava-1.5-7b": 6.7,
    "llava-next-video-34b": 34.4,
}


def shape_of(preset):
    return yaml.safe_load((resources.files("sglang_repro.configs") / "model" / f"{preset}.yaml").read_text())[
        "shape"
    ]


@pytest.mark.parametrize(("preset", "billions"), BILLIONS.items())
def test_a_preset_has_its_models_size_and_runs_on_random_weights_when_made_small(preset, billions):
    shape = shape_of(preset)
    assert OpenedModel(preset, True, shape).config.parameters / 1e9 == pytest.approx(billions, abs=0.4)
    text = shape.get("text_config", shape)
    text |= {"num_hidden_layers": 1, "hidden_size": 4 * text["num_attention_heads"], "intermediate_size": 32}
    options = {}
    if "vision_config" in shape:
        shape["vision_config"] |= {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32}
        options = {"video_data": [[noise(0), noise(1)]]}
    with sgl.Engine(preset, random_weights=True, shape=shape, kv_tokens=2000) as engine:
        assert len(engine.generate("See <video>", greedy(3), **options)["output_ids"]) == 3
        assert "weights are random" in engine.info().warnings[-1]


def test_weights_that_cannot_fit_are_refused_before_they_are_made():
    with pytest.raises(ValueError, match=r"need [\d.]+ GB, and this machine has"):
        sgl.Engine("huge", random_weights=True, shape=shape_of("llama-2-70b") | {"num_hidden_layers": 8_000})


def test_a_model_without_a_preset_shape_can_be_made_smaller(tiny_model, tmp_path):
    overrides = [f"model.path={tiny_model}", "+model.shape.max_position_embeddings=999", "repeats=1"]
    overrides += ["workload=shared_prefix", "workload.size=1", "workload.shared=9", "workload.output=1"]
    overrides += ["model.shape.num_hidden_layers=1"]
    assert "only with random_weights" in call("run", *overrides, cwd=tmp_path).stderr
    done = call("run", *overrides, "model.random_weights=true", "out=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert read_result(tmp_path / "out")[0]["model"]["context_length"] == 999
