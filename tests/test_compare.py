"""The regression gate, and this project's own use of it."""

import copy
import itertools
import json
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from sglang_repro.analysis.statistics.comparison import comparison_rows
from sglang_repro.harness.measure.metrics import medians
from sglang_repro.harness.sweep import alternating
from sglang_repro.protocol import BackendError
from sglang_repro.results.cells import load_cells
from sglang_repro.results.folder import ResultFolder
from sglang_repro.results.publish import publish
from tests.support.commands import call
from tests.support.results import copy_of_fixture
from tests.support.servers import serving

BASELINE = Path(__file__).parent / "fixtures" / "work_counts"


def test_work_counts_are_no_worse_than_the_stored_baseline(tmp_path, request):
    done = call("run", "-m", "+experiment=gate", "out=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    cells, _ = load_cells(tmp_path / "out")
    publish(cells, tmp_path / "published")
    if request.config.getoption("--update-baseline"):
        shutil.rmtree(BASELINE, ignore_errors=True)
        shutil.copytree(tmp_path / "published", BASELINE)
    # The Hub's revision moves with any commit. One that changed the tokens would show in the counts.
    revision = cells[0].result["model"]["revision"]
    for file in shutil.copytree(BASELINE, tmp_path / "stored").rglob("result.json"):
        result = json.loads(file.read_text())
        file.write_text(json.dumps(result | {"model": result["model"] | {"revision": revision}}))
    counts = "failed,computed_tokens,forward_passes,hit_rate"
    done = call("compare", "stored", "published", "--only", counts, cwd=tmp_path)
    assert done.returncode == 0, f"{done.stdout}{done.stderr}If it is meant: scripts/test --update-baseline"
    # The gate passes over made-up answers. They come from the slots that were planned, so they check those.
    stored, published = (load_cells(tmp_path / side)[0] for side in ("stored", "published"))
    assert [cell.answers() for cell in stored] == [cell.answers() for cell in published]
    assert done.stdout.count("hit rate") == done.stdout.count("forward passes") == 5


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
    assert "cache went from radix to table" in worse.stdout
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


def set_count(name, value):
    return lambda repeat, _: repeat["counts"].update({name: value})


def set_hit_rate(value):
    return lambda repeat, _: repeat["metrics"].update(hit_rate=value)


def set_answer(value):
    return lambda _, line: line["variables"].update(answer=value)


def write_rounds(folder, changes, *, apart=False, sweep=None, **marks):
    """A round for each change: as the repeats of one cell, or in folders apart, as `--revisions` has them."""
    for number, group in enumerate([[one] for one in changes] if apart else [changes]):
        file = copy_of_fixture(folder / str(number) / "0_mmlu_sglang")
        result, repeats, lines = json.loads(file.read_text()), [], []
        for change in group:
            repeat = copy.deepcopy(result["repeats"][0])
            repeat["counts"] |= {"retried_calls": 0, "lost_replicas": 0}
            lines.append({"id": "only", "repeat": len(repeats), "variables": {"answer": "A"}, "error": None})
            if change:
                change(repeat, lines[-1])
            repeats.append(repeat)
        is_partial = any(one["counts"]["failed"] or one["counts"]["lost_replicas"] for one in repeats)
        result |= {part: medians([one[part] for one in repeats]) for part in ("metrics", "counts")}
        result |= {name: result[name] | mark for name, mark in marks.items()}
        file.write_text(
            json.dumps(
                result | {"repeats": repeats, "sweep": sweep, "status": "partial" if is_partial else "ok"}
            )
        )
        file.with_name("programs.jsonl").write_text("\n".join(map(json.dumps, lines)))


def worse_checks(tmp_path, new="new"):
    done = call("compare", "old", new, cwd=tmp_path)
    worse = [line.split(" | ")[1] for line in done.stdout.splitlines() if "WORSE" in line]
    assert done.returncode == bool(worse), done.stderr
    return worse


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("change", "measure"),
    [
        (set_count("failed", 1), "failed programs"),
        (set_count("retried_calls", 1), "retried calls"),
        (set_count("lost_replicas", 1), "lost replicas"),
        (set_count("computed_tokens", 600), "computed tokens"),
        (set_hit_rate(0.55), "hit rate"),
        (set_answer("B"), "answers kept"),
    ],
)
def test_a_fault_in_any_one_round_fails(tmp_path, change, measure, apart):
    write_rounds(tmp_path / "old", [None] * 3, apart=apart)
    for place in range(3):
        write_rounds(tmp_path / str(place), [change if n == place else None for n in range(3)], apart=apart)
        assert worse_checks(tmp_path, str(place)) == [measure]


def slower(quantity, statistic):
    def change(repeat, _):
        repeat["metrics"][quantity][statistic] *= 1.5

    return change


@pytest.mark.parametrize(
    ("check", "change", "enough", "too_little"),
    [
        ("failed", set_count("failed", 2), 2, 1),
        ("retries", set_count("retried_calls", 2), 2, 1),
        ("computed_tokens", set_count("computed_tokens", 600), 1, 0.006),
        ("hit_rate", set_hit_rate(0.55), 0.5, 0.003),
        ("answers", set_answer("B"), 1, 0.5),
        ("ttft", slower("ttft_s", "mean"), 0.6, 0.4),
        ("ttft_p95", slower("ttft_s", "p95"), 0.6, 0.4),
        ("latency_p95", slower("latency_s", "p95"), 0.6, 0.4),
    ],
)
def test_each_check_has_a_switch_and_a_tolerance(tmp_path, check, change, enough, too_little):
    for side, one in (("old", None), ("new", change)):
        write_rounds(tmp_path / side, [one] * 3, sweep="same")
    statuses = {
        f"--only {check}": 1,
        f"--tolerance {check}={too_little}": 1,
        f"--tolerance {check}={enough}": 0,
        f"--skip {check}": 0,
        f"--only {check} --skip {check}": 2,
        f"--skip {check}s": 2,
    }
    found = {
        flags: call("compare", "old", "new", *flags.split(), cwd=tmp_path).returncode for flags in statuses
    }
    assert found == statuses


AGENT = """
import sglang_repro as sgl

@sgl.function
def agent(s, n):
    s += f"You help. {OPENING}" + "Keep to the rules of the house, and be kind. " * RULES + f"Case {n}:"
    s += sgl.gen("answer", max_tokens=4, temperature=0, ignore_eos=True)

inputs = [{"n": n} for n in range(8)]
"""


def test_one_simulated_round_passes_a_shorter_prompt_and_names_what_spoils_one(tiny_model, tmp_path):
    own = ["workload=custom", "workload.path=agent.py", "system=simulated", "system.hardware=a10g"]
    stamp = "{f'It is 2026-03-01 09:0{n}:00. '}"
    for name, opening, rules in (("old", "", "8"), ("short", "", "4"), ("stamped", stamp, "8")):
        (tmp_path / "agent.py").write_text(AGENT.replace("{OPENING}", opening).replace("RULES", rules))
        call("run", *own, f"model.path={tiny_model}", "repeats=1", f"out={name}", cwd=tmp_path)
    short, stamped = (call("compare", "old", new, cwd=tmp_path) for new in ("short", "stamped"))
    assert (short.returncode, "are shorter" in short.stdout, "answers" in short.stdout) == (0, True, False)
    assert (stamped.returncode, "the prompts share less (timestamp at" in stamped.stdout) == (1, True)


def test_publishing_keeps_a_later_rounds_change(tmp_path):
    for side, second in (("old", None), ("new", set_answer("B"))):
        write_rounds(tmp_path / "runs" / side, [None, second, None])
        publish(load_cells(tmp_path / "runs" / side)[0], tmp_path / side)
    assert worse_checks(tmp_path) == ["answers kept"]
    assert [len(load_cells(tmp_path / side)[0][0].lines) for side in ("old", "new")] == [1, 2]


def test_a_round_that_could_not_be_measured_fails(tmp_path):
    for side in ("old", "new"):
        write_rounds(tmp_path / side, [None] * 3, apart=True)
    cell = load_cells(tmp_path / "new")[0][1]
    ResultFolder(cell.path).write_gap("mmlu", cell.config, BackendError("it crashed"))
    (cell.path / "result.json").unlink()
    assert worse_checks(tmp_path) == ["status"]


@pytest.mark.parametrize("broken", [[0], [0, 1]])
def test_a_sweeps_cell_that_could_never_be_measured_fails(tmp_path, broken):
    def with_ranks(ranks, pool):
        def change(result):
            result["config"]["system"] |= {"tp": ranks, "kv_tokens": None}
            result["system"]["kv_tokens"] = pool * ranks  # It follows the memory that was free.

        return change

    for (side, pool), ranks in itertools.product((("old", 100), ("new", 101)), (1, 2)):
        copy_of_fixture(tmp_path / side / str(ranks), with_ranks(ranks, pool))
    assert worse_checks(tmp_path) == []
    for cell in map(load_cells(tmp_path / "new")[0].__getitem__, broken):
        ResultFolder(cell.path).write_gap("mmlu", cell.config, ValueError("it does not load"))
    assert worse_checks(tmp_path) == ["status"] * len(broken)


def test_cells_are_told_apart_by_their_load_and_another_target_is_refused(tmp_path):
    def at(share):
        target = {"ttft": 1, "tpot": None, "seconds": None, "share": share}
        return lambda result: result["config"].update(target=target)

    for place, share in (("old/0", 0.9), ("old/1", 0.5), ("new", 0.5)):
        copy_of_fixture(tmp_path / place, at(share))
    assert "| mmlu target.share=0.5 on " in call("compare", "old", "old", cwd=tmp_path).stdout
    assert "differ in their target" in call("compare", "old/0", "new", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("load", "is_drawn"), [({}, False), ({"mode": "arrivals", "rate": 2}, True), ({"shuffle": True}, True)]
)
def test_loads_that_were_drawn_from_different_seeds_are_refused(tmp_path, load, is_drawn):
    for seed, place in enumerate(["old", "new"]):
        copy_of_fixture(tmp_path / place, lambda result, seed=seed: result["config"].update(load, seed=seed))
    done = call("compare", "old", "new", cwd=tmp_path)
    assert (done.returncode, "differ in their seed" in done.stderr) == (2 * is_drawn, is_drawn)


def test_a_revision_imports_its_own_copy_of_what_is_installed_from_the_working_tree(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "src")
    path = alternating._env(Path("/checkout"), tmp_path)["PYTHONPATH"]
    assert path.split(os.pathsep)[0] == "/checkout/src"


NEARLY_GREEDY = {"workload": {"is_nearly_greedy": True}}
WARM, SAMPLED = {"system": {"cache": "warm"}}, {"workload": {"is_sampled": True}}


@pytest.mark.parametrize(
    ("change", "old", "new", "marks", "is_worse"),
    [
        (set_hit_rate, [0.6, 0.61, 0.6], [0.6, 0.59, 0.61], {}, False),
        (set_hit_rate, [0.6], [0.6, 0.59, 0.61], SAMPLED, False),
        (set_hit_rate, [0.6], [0.6, 0.5, 0.61], SAMPLED, True),
        (set_hit_rate, [0.6, 0.61, 0.62], [0.6, 0.59, 0.61], SAMPLED, False),
        (set_hit_rate, [0.6, 0.6, 0.6], [0.59, 0.59, 0.59], SAMPLED, True),
        (set_hit_rate, [0.6, 0.99, 0.99], [0.6, 0.99, 0.99], WARM, False),
        (set_hit_rate, [0.99, 0.99, 0.99], [0.6, 0.99, 0.99], WARM, False),
        (set_hit_rate, [0.6, 0.99, 0.99], [0.5, 0.99, 0.99], WARM, True),
        (set_hit_rate, [0.6, 0.99, 0.99, 0.99], [0.99, 0.8, 0.99, 0.99], WARM, True),
        (set_answer, "ABA", "BCA", {}, False),
        (set_answer, "AAA", "ABA", SAMPLED, False),
        (set_answer, "AAA", "ABA", NEARLY_GREEDY, False),
        (set_answer, "AAA", "ABA", NEARLY_GREEDY | {"system": {"same_bits": True}}, True),
        (partial(set_count, "retried_calls"), [None, None], [0, 3], {}, False),
        (partial(set_count, "retried_calls"), [0, 0], [None, None], {}, False),
        (partial(set_count, "retried_calls"), [2, 0], [0, 2], {}, False),
        (partial(set_count, "retried_calls"), [2, 0], [2, 1], {}, True),
    ],
)
def test_rounds_may_vary_as_unchanged_code_makes_them(tmp_path, change, old, new, marks, is_worse):
    for side, values in (("old", old), ("new", new)):
        write_rounds(tmp_path / side, list(map(change, values)), **marks)
    assert bool(worse_checks(tmp_path)) == is_worse


def test_the_table_shows_one_rounds_retries_and_lost_replicas(tmp_path):
    write_rounds(tmp_path, [None, set_count("retried_calls", 2), set_count("lost_replicas", 1)])
    (row,) = comparison_rows(load_cells(tmp_path)[0])
    assert row["Notes"].endswith("2 calls RETRIED; 1 replicas LOST")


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
