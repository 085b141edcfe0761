"""Replicas, as real actors on a private Ray."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.load.driver import run_repeat
from sglang_repro.harness.measure.call_lines import call_lines
from sglang_repro.harness.measure.metrics import measure
from sglang_repro.results.cells import load_cells
from sglang_repro.runtime.parallel import reaper
from sglang_repro.workloads import mmlu
from tests.support.commands import call
from tests.support.data import write_data
from tests.support.engines import assert_same_results, greedy
from tests.support.processes import descendants, is_gone
from tests.support.servers import serving, wait_until

pytest.importorskip("ray")
LOOPBACK = ("0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000")


def listening_addresses(pids):
    sockets = {
        os.path.realpath(fd).rpartition("[")[2][:-1]
        for pid in pids
        for fd in Path(f"/proc/{pid}/fd").glob("*")
    }
    rows = [line.split() for file in Path("/proc/net").glob("tcp*") for line in file.read_text().splitlines()]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in sockets}


def test_two_replicas_keep_the_hits_serve_and_outlive_the_death_of_one(tiny_engine, tiny_model, tmp_path):
    """One test, since Ray is slow to start."""
    data = DataSource(str(write_data(tmp_path, subjects=("art", "law", "math", "zoology"))))
    tasks = mmlu.build(data, "small", None).tasks
    alone = measure(run_repeat(tasks, tiny_engine, 64, ""), None, None)
    prompts = [f"{n} is where this starts" for n in range(6)]
    expected = tiny_engine.generate(prompts, greedy(300), return_logprob=True)
    before = descendants(os.getpid())
    with sgl.Engine(tiny_model, replicas=2) as engine:
        started = {pid: name for pid, name in descendants(os.getpid()).items() if pid not in before}
        assert any(reaper.__file__ in command for command in started.values())
        assert set() < listening_addresses([os.getpid(), *started]) <= set(LOOPBACK)

        routed = measure(repeat := run_repeat(tasks, engine, 64, "", profile=True), None, None)
        passes = [span for span in repeat.spans if span.counters]
        assert (len(passes), {span.replica for span in passes}) == (
            routed["counts"]["forward_passes"],
            {0, 1},
        )
        lines = list(call_lines(repeat, 0))
        assert sum(line["replica"] for line in lines) == routed["counts"]["calls_per_replica"][1]
        assert all(
            one["arrival_s"] < one["admission_s"] < one["first_token_s"] <= one["end_s"] for one in lines
        )
        assert routed["metrics"]["hit_rate"] > 0.95 * alone["metrics"]["hit_rate"]
        assert min(routed["counts"]["calls_per_replica"]) >= 0.35 * len(tasks)
        extras = greedy(8, repetition_penalty=2, logit_bias={50: 1})
        salted = [engine.generate(prompts[0] * 9, extras, cache_salt=salt) for salt in "aab"]
        assert [bool(one["meta_info"]["cached_tokens"]) for one in salted] == [False, True, False]
        assert salted[0]["output_ids"] == tiny_engine.generate(prompts[0] * 9, extras)["output_ids"]
        turn = {"sampling_params": greedy(3), "session_params": {"id": (session := engine.open_session())}}
        first_turn, second_turn = (engine.generate(text, **turn)["meta_info"] for text in ("The dog", " ran"))
        assert second_turn["prompt_tokens"] > first_turn["prompt_tokens"] + 3
        engine.close_session(session)  # Which ends a program on every replica.
        with serving(engine) as url:
            reply = httpx2.post(f"{url}/generate", json={"text": prompts[0], "sampling_params": greedy(5)})
            assert reply.json()["output_ids"] == expected[0]["output_ids"][:5]
            assert httpx2.get(f"{url}/metrics").is_success
            assert httpx2.post(f"{url}/score", json={"text": "a", "choices": ["b", "c"]}).is_success

        stream = engine.generate(prompts, greedy(300), return_logprob=True, stream=True)
        next(stream)
        first, second = (pid for pid, name in started.items() if name.startswith("ray::Replica"))
        os.kill(first, signal.SIGKILL)
        final = {update["index"]: update for update in stream}
        assert_same_results([final[number] for number in range(6)], expected)
        assert engine.stats()["lost_replicas"] == 1 <= engine.stats()["retried_calls"]
        with serving(engine) as url:
            assert httpx2.get(f"{url}/health").status_code == 200
            os.kill(second, signal.SIGKILL)
            wait_until(lambda: httpx2.get(f"{url}/health").status_code == 503)
    wait_until(lambda: all(map(is_gone, started)))


def test_the_reaper_ends_the_children_of_a_killed_process():
    with subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE) as raylet:
        agent = int(raylet.stdout.readline())
        with subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, str(raylet.pid)], stdout=subprocess.PIPE
        ) as one:
            one.stdout.readline()
            was_alive = not is_gone(agent)
            raylet.kill()
    assert was_alive
    wait_until(lambda: is_gone(agent))


@pytest.mark.slow
def test_a_killed_process_leaves_no_ray_behind():
    script = "from sglang_repro.runtime.parallel.cluster import connect; connect(None, 1); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], **pipes) as owner:
        owner.stdout.readline()
        started = descendants(owner.pid)
        owner.kill()
    assert any("Agent" in name or "agent" in name for name in started.values())
    wait_until(lambda: all(map(is_gone, started)), patience_s=20)


KILLER = """
import itertools, os, signal
import sglang_repro as sgl
from tests.support.processes import descendants

started = itertools.count(1)

@sgl.function
def ask(s, n):
    if n == 5 and next(started) == 1:
        own = [pid for pid, name in descendants(os.getpid()).items() if name.startswith("ray::Replica")]
        os.kill(own[0], signal.SIGKILL)
    s += f"{n} is where this starts" + sgl.gen("reply", max_tokens=8, temperature=0, ignore_eos=True)

inputs = [{"n": n} for n in range(12)]
"""


@pytest.mark.slow
def test_the_harness_starts_the_system_again_after_a_repeat_that_lost_a_replica(tiny_model, tmp_path):
    (tmp_path / "killer.py").write_text(KILLER)
    own = ["workload=custom", "workload.path=killer.py", f"model.path={tiny_model}", "system.replicas=2"]
    done = call("run", *own, "concurrency=2", "repeats=2", "out=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (cell,), _ = load_cells(tmp_path / "out")
    assert (cell.tally("lost_replicas"), cell.tally("failed")) == ([1, 0], [0, 0])
    assert all(cell.result["repeats"][1]["counts"]["calls_per_replica"])
    assert (cell.result["status"], cell.answers(1)) == ("partial", cell.answers(0))
