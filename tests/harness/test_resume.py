"""A sweep mixes no inputs: not on resuming, and not between two programs."""

import json
import shutil
import sys
from unittest import mock

from sglang_repro.harness.data.sources import DataSource
from sglang_repro.workloads import custom
from tests.support.commands import call

PROGRAM = """
import pathlib, sglang_repro as sgl

RULES = pathlib.Path("rules.txt").read_text()

@sgl.function
def ask(s, text):
    import auth
    s += auth.OPENING + RULES + text + sgl.gen("answer", max_tokens=1)

inputs = [{"text": text} for text in pathlib.Path("data.txt").read_text().split()]
"""
SIMULATED = ["-m", "system=simulated", "system.hardware=a10g", "repeats=1", "out=out", "resume=true"]


def test_each_changed_input_is_refused(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "model")
    (tmp_path / "ask.py").write_text(PROGRAM)
    (tmp_path / "data.txt").write_text("a b")
    (tmp_path / "rules.txt").write_text("Be kind.")
    (tmp_path / "auth.py").write_text("OPENING = 'Hello.'")
    (tmp_path / "own_policy.py").write_text(
        "from sglang_repro.runtime.policies.eviction.slru import SegmentedLru as Mine\n"
    )
    sweep = [*SIMULATED, "workload=custom", "workload.path=ask.py", "model.path=model"]
    sweep += ["system.eviction=own_policy.Mine"]
    assert [call("run", *sweep, cwd=tmp_path).returncode for _ in range(2)] == [0, 0]
    for file, added, named in [
        ("data.txt", " c", "the workload's data"),
        ("ask.py", "# Edited.", "the workload's file"),
        ("auth.py", "# Edited.", "the module auth"),
        ("rules.txt", " Be brief.", "what workload.path names"),
        ("model/config.json", " ", "what model.path names"),
        ("own_policy.py", "# Edited.", "what system.eviction names"),
    ]:
        (tmp_path / file).write_text((before := (tmp_path / file).read_text()) + added)
        done = call("run", *sweep, cwd=tmp_path)
        assert (done.returncode, f"{named} has changed" in done.stderr) == (1, True)
        (tmp_path / file).write_text(before)


def test_a_log_with_other_requests_or_other_times_is_refused(tiny_model, tmp_path):
    def replayed(times):
        records = ({"timestamp": 1.7e9 + at, "prompt": "Hello", "output_tokens": 1} for at in times)
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
        log = ["workload=trace", "workload.path=log.jsonl", "workload.timed=true"]
        return call("run", *SIMULATED, *log, f"model.path={tiny_model}", cwd=tmp_path)

    assert [replayed([0, 1, 2]).returncode for _ in range(2)] == [0, 0]
    for times in ([0, 1], [0, 1, 5]):
        assert "the workload's data has changed" in replayed(times).stderr


def test_two_programs_of_a_sweep_each_import_their_own_neighbours(tmp_path):
    for version in "ab":
        (tmp_path / version).mkdir()
        (tmp_path / version / "its_prompts.py").write_text(f"TEXT = {version!r}")
        (tmp_path / version / "ask.py").write_text(
            "import its_prompts, sglang_repro as sgl\n"
            "program, inputs = sgl.function(lambda s, text: None), [{'text': its_prompts.TEXT}]"
        )
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [*sys.path]):
        built = [custom.build(DataSource(None), str(tmp_path / one / "ask.py"), None) for one in "aba"]
    assert [workload.tasks[0].arguments["text"] for workload in built] == ["a", "b", "a"]
