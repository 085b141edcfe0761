"""The regression gate, and this project's own use of it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from sglang_repro.results.cells import load_cells
from sglang_repro.results.publish import publish
from tests.support.commands import call
from tests.support.results import copy_of_fixture
from tests.support.servers import serving

BASELINE = Path(__file__).parent / "fixtures" / "work_counts"


def test_work_counts_are_no_worse_than_the_stored_baseline(tmp_path, request):
    done = call("run", "-m", "+experiment=gate", "out=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    publish(load_cells(tmp_path / "out")[0], tmp_path / "published")
    if request.config.getoption("--update-baseline"):
        shutil.rmtree(BASELINE, ignore_errors=True)
        shutil.copytree(tmp_path / "published", BASELINE)
    done = call("compare", BASELINE, "published", cwd=tmp_path)
    assert done.returncode == 0, f"{done.stdout}{done.stderr}If it is meant: scripts/test --update-baseline"
    assert done.stdout.count("answers kept") == done.stdout.count("forward passes") == 5


def test_a_loss_of_hits_is_caught_and_other_data_is_refused(tiny_model, tmp_path):
    common = [
        f"model.path={tiny_model}",
        "data.sample=true",
        "workload.size=8",
        "repeats=1",
        "system.lockstep=true",
    ]
    for name, change in {"old": [], "worse": ["system.cache=table"], "other": ["workload.size=7"]}.items():
        assert call("run", *common, *change, f"out={name}", cwd=tmp_path).returncode == 0
    worse = call("compare", "old", "worse", "--markdown", "summary.md", cwd=tmp_path)
    assert worse.returncode == 1
    failing = [
        line.split(" | ")[1] for line in (tmp_path / "summary.md").read_text().splitlines() if "WORSE" in line
    ]
    assert {"computed tokens", "hit rate"} <= set(failing)
    assert call("compare", "worse", "old", cwd=tmp_path).returncode == 0
    other = call("compare", "old", "other", cwd=tmp_path)
    assert (other.returncode, "differ in their data" in other.stderr) == (2, True)
    (tmp_path / "empty").mkdir()
    assert call("compare", "empty", "empty", cwd=tmp_path).returncode == 2


@pytest.mark.parametrize(
    ("slowdowns", "sweep", "status"),
    [
        ([1.2, 1.25, 1.15, 1.2, 1.22], "same", 1),
        ([1.2, 1.25, 1.15, 1.2, 1.22], "another", 0),
        ([1.05, 1.06, 1.04, 1.05, 1.05], "same", 0),
        ([2.5, 0.8, 1.4, 0.9, 1.1], "same", 0),
    ],
    ids=["clear", "not alternating", "too small", "not significant"],
)
def test_a_timing_fails_only_if_alternating_significant_and_large(tmp_path, slowdowns, sweep, status):
    for side, factors, identity in (("old", [1] * 5, "same"), ("new", slowdowns, sweep)):
        file = copy_of_fixture(tmp_path / side)
        result = json.loads(file.read_text())
        one = result["repeats"][0]
        repeats = [one | {"metrics": one["metrics"] | {"programs_per_s": 1 / factor}} for factor in factors]
        file.write_text(json.dumps(result | {"repeats": repeats, "sweep": identity}))
    assert call("compare", "old", "new", cwd=tmp_path).returncode == status


@pytest.mark.parametrize(
    ("is_nearly_greedy", "lockstep", "status"), [(False, False, 1), (True, True, 1), (True, False, 0)]
)
def test_a_changed_answer_fails_unless_a_near_tie_may_explain_it(
    tmp_path, is_nearly_greedy, lockstep, status
):
    def change(result):
        result["workload"]["is_nearly_greedy"] = is_nearly_greedy
        result["config"]["system"]["lockstep"] = lockstep

    for side in ("old", "new"):
        folder = copy_of_fixture(tmp_path / side, change).parent
        line = {"id": "only", "repeat": 0, "variables": {"answer": side}, "error": None}
        (folder / "programs.jsonl").write_text(json.dumps(line))
    assert call("compare", "old", "new", cwd=tmp_path).returncode == status


def test_two_servers_run_in_alternating_rounds(tiny_engine, tmp_path):
    with serving(tiny_engine) as old, serving(tiny_engine) as new:
        options = ["--rounds", 3, "--least-slowdown", "inf", "data.sample=true", "workload.size=2"]
        done = call("compare", "--servers", f"{old}/v1", f"{new}/v1", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok: time" in done.stdout


@pytest.mark.slow
def test_two_revisions_of_a_users_project_run_in_alternating_rounds(tmp_path):
    def git(*arguments):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments],
            cwd=tmp_path,
            check=True,
        )

    git("init", "--quiet")
    for word in "AB":
        (tmp_path / "mine.py").write_text(
            "import sglang_repro as sgl\n"
            "class Mine(sgl.SimpleBackend):\n"
            f"    def generate(self, request): return sgl.Generation('{word}', 'length', sgl.Usage())\n"
        )
        git("add", "mine.py")
        git("commit", "--quiet", "--message", word)
    own = ["system=custom", "system._target_=mine.Mine", "data.sample=true", "workload.size=2"]
    done = call("compare", "--revisions", "HEAD~", "HEAD", "--rounds", 3, *own, cwd=tmp_path)
    assert [line[:3] for line in done.stderr.splitlines()] == ["old", "new", "new", "old", "old", "new"]
    assert (done.returncode, "| answers kept | 2 | 0 | WORSE |" in done.stdout) == (1, True)
