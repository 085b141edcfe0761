"""Each example of docs/extending.md, with its own commands, in a folder outside the checkout."""

import json
import re
import shlex
from pathlib import Path

import sglang_repro as sgl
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
    assert (result["status"], result["system"]["fused"]) == ("ok", False)
    prompt = list(range(5, 40))
    with sgl.Engine(model) as engine:
        output = engine.generate(input_ids=prompt, sampling_params=greedy(9), return_logprob=True)
    load_transformers(model).assert_greedy(prompt, output)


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
