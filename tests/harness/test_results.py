"""The stored record: old files open whole, damaged ones are named, and errors go by their kind."""

import json
from pathlib import Path

import pytest

from sglang_repro.results.cells import load_cells
from sglang_repro.results.publish import publish
from sglang_repro.results.record import Counts, Metrics, ProgramLine, Result, WorkloadRecord
from tests.support.commands import call, read_result
from tests.support.results import FORMAT_1, copy_of_fixture

RESULTS = Path(__file__).parents[2] / "results"

OWN = """
import sglang_repro as sgl

class NoSelect(sgl.Unsupported): pass
class Crash(sgl.BackendError): pass
Unsupported = type("Unsupported", (ValueError,), {})  # Only its name is ours.

class Failing(sgl.SimpleBackend):
    def __init__(self, error):
        super().__init__()
        self.error = error
    def generate(self, request):
        raise globals()[self.error]("not today")
"""


def test_every_stored_file_opens_with_the_very_keys_that_it_has(tmp_path):
    copy_of_fixture(tmp_path / "0", lambda result: result["metrics"].update(joules=3) or result.update(x=[1]))
    for folder in (tmp_path, FORMAT_1, RESULTS):
        cells, problems = load_cells(folder)
        files = [*folder.rglob("result.json"), *folder.rglob("gap.json")]
        assert problems == []
        assert {cell.path: cell.result for cell in cells} == {
            file.parent: json.loads(file.read_text()) for file in files
        }


@pytest.mark.parametrize(
    "key",
    ["repeats", "workload.fingerprint", "system.label", "metrics.hit_rate", "counts.failed", "config.mode"],
)
def test_a_missing_key_is_named_in_one_line(tmp_path, key):
    part, _, name = key.rpartition(".")
    file = copy_of_fixture(tmp_path / "0", lambda result: (result[part] if part else result).pop(name))
    assert load_cells(tmp_path) == ([], [f"{file} is left out: it is damaged, and lacks {key}"])


@pytest.mark.parametrize(
    ("errors", "reason", "is_unsupported"),
    [
        (["Unsupported: no: never"], "no: never", True),
        (["Unsupported: no", "BackendError: down"], "BackendError: down", False),
        ([None], None, False),
    ],
)
def test_a_file_from_before_errors_had_kinds(tmp_path, errors, reason, is_unsupported):
    folder = copy_of_fixture(tmp_path / "0").parent
    lines = [{"id": "a", "repeat": 0, "variables": {}, "error": error} for error in errors]
    (folder / "programs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (cell,), _ = load_cells(tmp_path)
    assert (cell.reason, cell.is_unsupported) == (reason, is_unsupported)


@pytest.mark.parametrize(
    ("error", "kind", "rounds", "note"),
    [
        ("NoSelect", "unsupported", 2, "unsupported: not today"),
        ("Crash", "backend", 1, "failed: Crash: not today"),
        ("Unsupported", "other", 2, "failed: Unsupported: not today"),
    ],
)
def test_an_error_goes_by_its_type_and_not_its_name(tmp_path, error, kind, rounds, note):
    (tmp_path / "failing.py").write_text(OWN)
    own = ["system=custom", "system._target_=failing.Failing", f"+system.error={error}", "data.sample=true"]
    done = call("run", "-m", *own, "workload.size=2", "repeats=2", "out=out", cwd=tmp_path)
    result, lines = read_result(tmp_path / "out" / "0_mmlu_custom")
    assert (done.returncode, note in done.stdout) == (int(kind != "unsupported"), True)
    assert [line["error_kind"] for line in lines] == [kind] * 2 * rounds
    publish(load_cells(tmp_path / "out")[0], tmp_path / "public")
    assert load_cells(tmp_path / "public")[0][0].is_unsupported == (kind == "unsupported")

    written = [
        {*result, "reason", "published_from", "quality", "causes", "warm", "by_turn", "by_tenant"},
        result["workload"],
        {*result["metrics"], "capacity", "cost_per_million_tokens", "cost_per_million_output_tokens"},
        result["counts"],
        {*lines[0], "tenant"},
    ]
    declared = [Result, WorkloadRecord, Metrics, Counts, ProgramLine]
    assert list(map(set, written)) == [set(record.__annotations__) for record in declared]
