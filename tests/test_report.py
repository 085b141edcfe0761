"""Experiments, and the reports on them."""

import ast
import csv
import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf, grammar_parser

import sglang_repro as sgl
import sglang_repro.run
from sglang_repro.analysis.figures.curves import draw_history
from sglang_repro.analysis.markup.markdown import markdown_table
from sglang_repro.analysis.paper.claims import claim_rows
from sglang_repro.harness.sweep.plan import plan_experiment
from sglang_repro.results.cells import load_cells
from tests.support.commands import RUN, call
from tests.support.results import copy_of_fixture, made_up

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
parse_once = cache(grammar_parser.parse)  # Every cell has the same interpolations.


@pytest.mark.parametrize("name", sorted(file.stem for file in (ROOT / "configs" / "experiment").iterdir()))
def test_every_line_of_every_experiment_composes(name, monkeypatch):
    monkeypatch.setattr("omegaconf.base.parse", parse_once)
    given = [f"+experiment={name}", "out=x"]
    with initialize_config_module("sglang_repro.configs", version_base="1.3"):
        experiment = OmegaConf.to_object(compose("run", given))
        # The last value of each list is enough, and the sweeps that it takes from others have their own test.
        own = OmegaConf.load(ROOT / "configs" / "experiment" / f"{name}.yaml").get("sweeps", ())
        experiment.sweeps = {sweep: experiment.sweeps[sweep] for sweep in own or experiment.sweeps}
        for sweep, lines in experiment.sweeps.items():
            last = [
                " ".join(f"{o.partition('=')[0]}={o.partition('=')[2].split(',')[-1]}" for o in line.split())
                for line in lines
            ]
            experiment.sweeps[sweep] = last[: 1 if name in ("paper", "quick", "simulated") else 4]
        cells = (
            [cell for cells in plan_experiment(experiment, given, Path("x")) for cell in cells]
            if experiment.sweeps
            else []
        )
    assert bool(cells or experiment.study) == (name != "common")
    for cell in cells:
        cell.config.check()


def test_no_experiment_holds_a_peer_to_float32_on_a_cpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr("sglang_repro.inputs.devices.cpu_has_bfloat16", lambda: False)
    for name in ("paper", "attribution", "larger", "peers", "peers_latency", "shapes"):
        with initialize_config_module("sglang_repro.configs", version_base="1.3"):
            sweeps = OmegaConf.to_object(compose("run", [f"+experiment={name}", "out=x"])).sweeps
        assert "dtype=float32" not in str(sweeps)


def test_the_papers_own_set_up_is_checked_before_anything_runs(tmp_path):
    done = call(
        "run", "-m", "+experiment=paper_1gpu", "workload=mmlu", "model.path=nowhere", "out=out", cwd=tmp_path
    )
    duration, error = done.stderr.splitlines()
    assert (done.returncode, duration.partition(" minutes")[0]) == (1, "11 cells: about 55")
    assert "no NVIDIA GPU" in error or "nowhere" in error


def test_workloads_select_an_experiments_cells_and_leave_no_other_folder(tmp_path):
    done = call("run", "-m", "+experiment=gate", "workload=mmlu,react", "out=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    folders = [path.name for path in sorted((tmp_path / "out").rglob("*")) if path.is_dir()]
    assert folders == ["gate", "0_mmlu_simulated"]


def test_an_experiment_refuses_a_list_that_selects_no_cells(tmp_path):
    done = call("run", "-m", "+experiment=gate", "seed=0,1", "out=out", cwd=tmp_path)
    assert done.stderr.startswith("error: seed=0,1: in an experiment, only workload=")


def test_damaged_and_newer_files_are_named_and_the_rest_is_drawn_with_text_as_text(tmp_path):
    label = "=<script>$x^$|"

    def relabel(commit, policy):
        def change(result):
            result["config"]["system"] |= {"label": label, "eviction": policy}
            result["environment"]["commit"] = commit

        return change

    for number, (commit, policy) in enumerate([("aaaaaaa", "lru"), ("bbbbbbb", "lru"), ("bbbbbbb", "lfu")]):
        copy_of_fixture(tmp_path / "runs" / str(number), relabel(commit, policy))
    copy_of_fixture(tmp_path / "runs" / "newer", lambda result: result.update(format=2))
    copy_of_fixture(tmp_path / "runs" / "cut").write_text('{"format": 1, "sta')
    done = call("report", "runs", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert all(words in done.stderr for words in ("it is damaged", "it has format 2", "evicted nothing"))
    report = tmp_path / "runs" / "report"
    assert {"runs.png", "runs.pdf", "history.png"} <= {file.name for file in report.iterdir()}
    page = (report / "index.html").read_text()
    assert ("&lt;script&gt;" in page, "<script>" in page) == (True, False)
    assert "DIFFER in their commit: aaaaaaa, bbbbbbb" in (report / "tables.md").read_text()
    assert r"=\<script\>\$x^\$\|" in (report / "tables.md").read_text()
    assert r"=\textless{}script\textgreater{}\$x\textasciicircum{}\$" in (report / "runs.tex").read_text()
    assert {row["system"] for row in csv.DictReader((report / "results.csv").read_text().splitlines())} == {
        f"'{label}"
    }


def test_a_label_is_neither_dropped_from_a_legend_nor_obeyed(tmp_path):
    for commit in "ab":

        def change(result, commit=commit):
            result["config"]["system"] |= {"label": "\x1b[2J\r=1", "eviction": "_mine.Policy"}
            result["environment"]["commit"] = commit

        copy_of_fixture(tmp_path / "eviction" / commit, change)
    (legend,) = sgl.plot_results(tmp_path / "eviction", "seed", hue="system.eviction").legends[0].get_texts()
    assert legend.get_text().strip() == "_mine.Policy"
    assert call("report", "eviction", cwd=tmp_path).returncode == 0
    for name in ("index.html", "tables.md", "results.csv", "eviction.tex"):
        content = (tmp_path / "eviction" / "report" / name).read_bytes()
        assert (b"x1b" in content, b"\x1b" in content, b"\r" in content) == (True, False, False)


def test_another_load_is_no_point_of_the_same_history(tmp_path):
    def change(result):
        result["environment"]["commit"], result["config"]["mode"] = "bbbbbbb", "latency"

    copy_of_fixture(tmp_path / "0")
    copy_of_fixture(tmp_path / "1", change)
    assert draw_history(load_cells(tmp_path)[0], "programs_per_s") is None


def test_a_cell_that_unlike_sweeps_share_is_no_history_unless_one_is_asked_for():
    cells = [made_up([1], workload) for workload in ("mmlu", "mmlu", "rag", "react", "hellaswag")]
    cells[0].result["environment"]["commit"] = "bbbbbbb"
    assert draw_history(cells, None) is None
    with pytest.raises(ValueError, match="no metric 'hitrate'"):
        draw_history(cells, "hitrate")
    assert [len(draw_history(*one).axes[0].lines) for one in ((cells[:3], None), (cells, "hit_rate"))] == [
        1,
        1,
    ]


def test_publishing_drops_text_and_paths_and_never_its_own_source(tmp_path):
    copy_of_fixture(
        tmp_path / "runs" / "0", lambda result: result["config"]["data"].update(dir="/home/me/data")
    )
    for _ in range(2):
        assert call("report", "runs", "--publish", "public", cwd=tmp_path).returncode == 0
    (cell,), (original,) = (load_cells(tmp_path / name)[0] for name in ("public", "runs"))
    assert cell.config["data"]["dir"] == "…/data"
    assert cell.answers().keys() == original.answers().keys()
    assert not set(cell.answers().values()) & set(original.answers().values())
    assert call("report", "public", "--publish", "public", cwd=tmp_path).returncode == 1
    assert (cell.path / "result.json").exists()


def test_the_published_claims_are_those_of_the_published_results_which_are_small():
    cells, problems = load_cells(RESULTS)
    tables = (RESULTS / "report" / "tables.md").read_text()
    assert problems == []
    assert markdown_table(claim_rows(cells)) in tables
    kept = [
        line[1:] for line in (ROOT / ".gitignore").read_text().splitlines() if line.startswith("!results")
    ]
    ignored = {file for file in (RESULTS / "report").iterdir() if not any(map(file.match, kept))}
    assert sum(file.stat().st_size for file in set(RESULTS.rglob("*")) - ignored if file.is_file()) < 5e6


@pytest.mark.parametrize("notebook", sorted(RESULTS.glob("*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run(notebook, monkeypatch, tmp_path):
    def in_this_process(command, cwd, **_):
        assert command[:3] == RUN
        monkeypatch.setattr(subprocess, "run", run)
        one_pool = [one.partition(",")[0] if "kv_tokens" in one else one for one in command[3:]]
        done = call("run", *one_pool, cwd=cwd)
        assert done.returncode == 0, done.stderr

    run = subprocess.run
    monkeypatch.setattr(subprocess, "run", in_this_process if "subprocess" in notebook.read_text() else run)
    monkeypatch.chdir(notebook.parent)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names = {}
    for cell in json.loads(notebook.read_text())["cells"]:
        if cell["cell_type"] == "code":
            module = ast.parse("".join(cell["source"]).replace("%matplotlib inline", ""))
            shown = module.body.pop()
            exec(compile(module, notebook.name, "exec"), names)
            assert eval(ast.unparse(shown), names) is not None
