"""Each example of docs/extending.md, with its own commands, in a folder outside the checkout."""

import importlib
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

import sglang_repro as sgl
from sglang_repro.runtime.kernels.cpu import runnable_builds
from sglang_repro.runtime.models import registry
from tests.support.checkpoints import load_transformers, write_checkpoint
from tests.support.commands import call
from tests.support.engines import greedy

SECTIONS = (Path(__file__).parents[1] / "docs" / "extending.md").read_text().split("\n## ")[1:]


def follow(title, folder):
    """Returns the results that the section's commands stored."""
    (section,) = (one for one in SECTIONS if one.startswith(title))
    for source, name in re.findall(
        r"```(?:python|yaml)\n((?:# @.*?\n)?# ([\w./]+)\n.*?)```", section, re.DOTALL
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    for command in re.findall(r"^sglang-repro (.+)", section.replace("\\\n", ""), re.MULTILINE):
        done = call(*shlex.split(command), cwd=folder)
        assert done.returncode == 0, done.stderr
    return [json.loads(file.read_text()) for file in sorted(folder.rglob("result.json"))]


def test_a_policy(tmp_path):
    counts = [result["counts"] for result in follow("A policy", tmp_path)]
    assert len({(one["cached_tokens"], one["evicted_tokens"], one["forward_passes"]) for one in counts}) > 2


def test_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))
    multipliers = {f"{name}_multiplier": 0.4 for name in ("embedding", "attention", "residual")}
    model = write_checkpoint(tmp_path / "granite", "granite", logits_scaling=0.5, **multipliers)
    (result,) = follow("A model", tmp_path)
    assert (result["status"], result["system"]["fused"]) == ("ok", bool(runnable_builds()))
    prompt = list(range(5, 40))
    with sgl.Engine(model) as engine:
        output = engine.generate(input_ids=prompt, sampling_params=greedy(9), return_logprob=True)
    load_transformers(model).assert_greedy(prompt, output)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("tiny", {"step_tokens": 7}),
        ("tiny", {"kernels": "reference"}),
        pytest.param("tiny", {"tp": 2}, marks=pytest.mark.slow),
        pytest.param("EleutherAI/pythia-160m", {}, marks=pytest.mark.slow),
    ],
)
def test_a_new_architecture(model, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))
    monkeypatch.delitem(sys.modules, "my_pythia", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    follow("A new architecture", tmp_path)
    if model == "tiny":
        model = write_checkpoint(tmp_path / "tiny", "gpt_neox", rotary_pct=0.5)
    prompt = list(range(5, 40))
    with importlib.import_module("my_pythia").Engine(model, **settings) as engine:
        output = engine.generate(input_ids=prompt, sampling_params=greedy(9), return_logprob=True)
        assert engine.info().details["fused"] == (engine.info().kernels == "cpu" and "tp" not in settings)
    # On the real weights, Transformers' own two ways of attending differ by 0.0006.
    load_transformers(model).assert_greedy(prompt, output, 3e-3 if isinstance(model, str) else 1e-3)


def test_a_workload(tmp_path):
    (result,) = follow("A workload", tmp_path)
    assert (result["counts"]["programs"], result["metrics"]["accuracy"]) == (2, 1)


def test_a_baseline(tmp_path):
    (result,) = follow("A baseline", tmp_path)
    assert (result["counts"]["output_tokens"], result["counts"]["prompt_tokens"]) == (32, None)


def test_an_experiment(tmp_path):
    pools = [result["system"]["kv_tokens"] for result in follow("An experiment", tmp_path)]
    assert pools == [700, 700, 4000, 4000]
    assert (tmp_path / "pool_study" / "report" / "index.html").exists()
