"""No command replaces or deletes a file that it did not write."""

import json
import shutil

import pytest

from sglang_repro.results.cells import load_cells
from sglang_repro.results.own_files import LEDGER
from sglang_repro.results.publish import publish
from tests.support.commands import call
from tests.support.results import copy_of_fixture


def published(source, target):
    publish(load_cells(source)[0], target)
    return sorted(str(cell.path.relative_to(target)) for cell in load_cells(target)[0])


def test_two_runs_are_both_published_and_a_users_file_stays(tmp_path):
    for name in "ab":
        copy_of_fixture(tmp_path / "runs" / name)
    published(tmp_path / "runs" / "a", public := tmp_path / "public")
    (notes := public / "runs" / "a" / "notes.txt").write_text("mine")
    shutil.move(tmp_path / "runs" / "a", tmp_path / "a")
    assert published(tmp_path / "runs" / "b", public) == ["runs/a", "runs/b"]
    shutil.move(tmp_path / "a", tmp_path / "runs" / "a")
    assert (published(tmp_path / "runs", public), notes.read_text()) == (["runs/a", "runs/b"], "mine")


def test_a_sweep_replaces_its_own_copy_and_not_a_namesake(tmp_path):
    for cell in ("a/fig5/0", "a/fig5/1", "b/fig5/0"):
        copy_of_fixture(tmp_path / cell, lambda result, run=cell[0]: result.update(sweep=run))
    published(tmp_path / "a", public := tmp_path / "public")
    assert published(tmp_path / "a" / "fig5" / "0", public) == ["fig5/0", "fig5/1"]
    with pytest.raises(ValueError, match="from another run"):
        published(tmp_path / "b", public)
    (notes := public / "fig5" / "1" / "notes.txt").write_text("mine")
    shutil.rmtree(tmp_path / "a" / "fig5" / "1")
    assert (published(tmp_path / "a", public), notes.exists()) == (["fig5/0"], True)


def test_a_run_is_not_published_over(tmp_path):
    copy_of_fixture(tmp_path / "runs" / "a")
    before = (file := copy_of_fixture(tmp_path / "public" / "runs" / "a")).read_bytes()
    with pytest.raises(ValueError, match="not a published result"):
        published(tmp_path / "runs", tmp_path / "public")
    assert file.read_bytes() == before


def test_a_publication_names_no_tenant_and_no_folder_of_a_log(tmp_path):
    def change(result):
        result["by_tenant"] = {"(others)": {"programs": 1}, "ann@example.com": {"programs": 2}}
        result["config"]["workload"]["path"] = "customers/log.jsonl"
        result["config"]["data"]["dir"] = "/home/Ann Lee/data"
        result["warnings"], result["modules"] = ["customers/log.jsonl is cut"], [["customers.ann", "0"]]

    copy_of_fixture(tmp_path / "runs" / "a", change)
    published(tmp_path / "runs", tmp_path / "public")
    result = json.loads((tmp_path / "public" / "runs" / "a" / "result.json").read_text())
    assert result["by_tenant"] == {"tenant-1": {"programs": 2}, "(others)": {"programs": 1}}
    assert result["config"]["workload"]["path"] == "…/log.jsonl"
    assert [word for word in ("customers", "Ann") if word in str(result)] == []


def test_a_report_replaces_only_its_own_files(tmp_path):
    file = copy_of_fixture(tmp_path / "runs" / "a")
    (report := tmp_path / "runs" / "report").mkdir()
    (report / "index.html").write_text("mine")
    refused = call("report", "runs", cwd=tmp_path)
    assert (refused.returncode, [one.read_text() for one in report.iterdir()]) == (1, ["mine"])
    (report / "index.html").unlink()
    assert call("report", "runs", cwd=tmp_path).returncode == 0
    (report / LEDGER).unlink()  # As an earlier version left it.
    file.write_text(file.read_text().replace('"label": null', '"label": "relabelled"'))
    assert call("report", "runs", cwd=tmp_path).returncode == 0
    assert "relabelled" in (report / "tables.md").read_text()
    (report / "tables.md").write_text("edited")
    assert "tables.md is not a file that" in call("report", "runs", cwd=tmp_path).stderr


def test_only_a_sweeps_folder_is_resumed(tmp_path):
    (tmp_path / "comparison.md").write_text("mine")
    done = call("run", "-m", "resume=true", "out=.", cwd=tmp_path)
    assert ("holds no sweep" in done.stderr, [one.read_text() for one in tmp_path.iterdir()]) == (
        True,
        ["mine"],
    )
