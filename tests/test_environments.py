"""A baseline's environment gets a Python on which its pins install."""

import subprocess
import sys
from pathlib import Path

import pytest

from sglang_repro.baselines import environments, recipes


@pytest.mark.parametrize(
    ("recipe", "minor", "is_ours"),
    [
        (recipes.lmql, 12, True),
        (recipes.lmql, 13, False),
        (lambda: recipes.guidance("0.1.8"), 13, False),
        (recipes.transformers, 14, True),
    ],
)
def test_another_python_is_sought_only_where_ours_is_too_new(monkeypatch, recipe, minor, is_ours):
    builds = []
    with monkeypatch.context() as patch:
        patch.setattr(environments, "built", lambda name, commands: builds.append(commands) or Path(name))
        patch.setattr(sys, "version_info", (3, minor, 0))
        recipe()
    program, *arguments = builds[-1][0]
    if is_ours:
        assert (len(builds), program) == (1, "python")
    else:
        assert (Path(program).name, ">=3.11,<3.13" in arguments) == ("uv", True)


@pytest.mark.peers
def test_uv_supplies_the_python_and_pip_installs(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 99, 0))
        python = environments.python_with("old", "install iniconfig", newest=(3, 11))
    report = "import iniconfig, sys; print(sys.version_info[:2])"
    assert subprocess.check_output([python, "-c", report], text=True) == "(3, 11)\n"


@pytest.mark.parametrize(
    "changed", ["model.safetensors", "pytorch_model.bin", "config.json", "tokenizer.json"]
)
def test_a_model_is_converted_again_once_a_file_of_it_has_changed(monkeypatch, tmp_path, changed):
    monkeypatch.setattr(recipes, "built", lambda name, commands: Path(name))
    (tmp_path / changed).write_text("old")
    before = recipes.w8a8(tmp_path)
    (tmp_path / "train.log").write_text("no part of the model")
    assert recipes.w8a8(tmp_path) == before
    (tmp_path / changed).write_text("newer")
    assert recipes.w8a8(tmp_path) != before
