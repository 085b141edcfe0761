from dataclasses import asdict, fields
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import sglang_repro.harness.config  # noqa: F401  It registers the resolver.
from sglang_repro.inputs.engine_rules import ENGINES, engine_rules
from sglang_repro.runtime.options import EngineOptions
from tests.support.settings_table import settings_table

ROOT = Path(__file__).parents[2]
SETTINGS = [option.name for option in fields(EngineOptions) if option.name != "on_evict"]


def test_the_manual_has_the_table_of_every_setting():
    table = settings_table(EngineOptions())
    assert [name for name in SETTINGS if f"| `{name}` |" not in table] == []
    assert table in (ROOT / "docs" / "engine.md").read_text(), table


def test_the_harness_has_every_setting_with_the_same_default():
    loaded = OmegaConf.load(ROOT / "configs" / "system" / "sglang.yaml")
    config = OmegaConf.to_container(loaded)
    config |= {name: loaded[name] for name, value in config.items() if str(value).startswith("${rule:")}
    its_own = {"_target_", "name", "label", "build", "program_share", "model_path"}
    assert config.keys() - its_own == set(SETTINGS)
    defaults = asdict(EngineOptions())
    stated = {name: config[name] for name in SETTINGS if not str(config[name]).startswith("${")}
    # Hydra can add a key only to a mapping, so an empty one stands for none.
    assert stated == {name: {} if value == {} else defaults[name] for name, value in stated.items()}


@pytest.mark.parametrize("name", sorted(set(SETTINGS) - {"ray_address"}))
@pytest.mark.parametrize("value", ["nonesuch", -1.5, ["x"]])
def test_a_value_of_the_wrong_kind_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        EngineOptions(**{name: value}).scheduler_factory()


@pytest.mark.parametrize(
    ("name", "least"), [("kv_tokens", 1), ("cache_depth", 1), ("tp", 1), ("starvation_steps", 0)]
)
def test_a_count_has_a_least_value(name, least):
    assert getattr(EngineOptions(**{name: least}), name) == least
    with pytest.raises(ValueError, match=f"{name} must be at least {least}"):
        EngineOptions(**{name: least - 1})


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_sets_the_same_rules_in_python_and_in_the_harness(engine):
    config = OmegaConf.load(ROOT / "configs" / "system" / "sglang.yaml")
    config.engine, options = engine, EngineOptions.from_dict({"engine": engine})
    for name, value in engine_rules(engine).items():
        assert config[name] == getattr(options, name) == value


def test_a_setting_that_is_given_wins_over_the_engines_rule():
    assert EngineOptions.from_dict({"engine": "vllm"}).schedule == "fcfs"
    assert EngineOptions.from_dict({"engine": "vllm", "schedule_policy": "lpm"}).schedule == "lpm"
