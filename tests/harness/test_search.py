"""The search for capacity, on a queue whose capacity is known. It runs on virtual time."""

import heapq
import json

import pytest

import sglang_repro as sgl
from sglang_repro.analysis.figures.latency_by_load import load_figure
from sglang_repro.analysis.statistics.capacity import capacity_rows
from sglang_repro.analysis.statistics.comparison import comparison_rows
from sglang_repro.protocol import SystemInfo, resolve
from sglang_repro.results.cells import load_cells
from sglang_repro.runtime.simulation.clock import VirtualClock
from tests.support.commands import call, read_result
from tests.support.results import made_up
from tests.support.servers import serving

PROGRAM = """
import sglang_repro as sgl

@sgl.function
def chat(s, n):
    s.set_defaults(tenant="ab"[n % 2])
    for turn in range(2):
        s += f"Question {n}." + sgl.gen(f"reply_{turn}", max_tokens=10, ignore_eos=True) + sgl.pause(0.25)

inputs = [{"n": n} for n in range(8)]
"""

# One call and no pause, so that a search needs few programs. The queue does 6 of these a second.
BRIEF = PROGRAM.replace("range(2)", "range(1)").replace(" + sgl.pause(0.25)", "")
SMALL = ["steady.programs=10", "steady.seconds=1"]


class Queue(sgl.Backend):
    """A slot takes `seconds` for a call, half of them to the first token. So 3 programs a second."""

    def __init__(self, slots=1, seconds=1 / 6, writes=10, reason="length", is_broken=False, cache="warm"):
        if is_broken:
            raise sgl.BackendError("it did not start")
        self.clock, self._free_at, self._seen = VirtualClock(), [0.0] * slots, set()
        self._seconds, self._writes, self._reason, self._cache = seconds, writes, reason, cache

    def submit_generate(self, request, on_progress=None):
        now = self.clock.now()
        start = max(now, self._free_at[0])
        heapq.heapreplace(self._free_at, start + self._seconds)
        usage = sgl.Usage(90, 90 * (request.prompt in self._seen), self._writes)
        self._seen.add(request.prompt)
        reply = sgl.Generation(" a", self._reason, usage, first_token_at=start + self._seconds / 2)
        future = type(over := self.clock.after(start + self._seconds - now))()
        over.add_done_callback(lambda _: resolve(future, reply))
        return future

    def submit_score(self, request):
        raise sgl.Unsupported("no select")

    def info(self):
        return SystemInfo(None, None, None, {"path": "queue"}, {"cache": self._cache})

    def flush_cache(self):
        if self._cache != "warm":
            self._seen.clear()

    def shutdown(self):
        pass


class Stalling(Queue):
    """It is quick, but stalls once, in the run that follows so many flushes."""

    def __init__(self, flushes):
        super().__init__(cache="flushed")
        self._flushes = flushes

    def flush_cache(self):
        self._flushes -= 1
        self._free_at = [self.clock.now() + 60 * (self._flushes == 0)]


class Mortal(Queue):
    """After so many calls it answers no more, or goes on without one of its replicas."""

    def __init__(self, calls, loses_replica=False):
        super().__init__()
        self._left, self._loses_replica = calls, loses_replica

    def submit_generate(self, request, on_progress=None):
        self._left -= 1
        if self._left < 0 and not self._loses_replica:
            raise sgl.BackendError("it is down")
        return super().submit_generate(request, on_progress)

    def stats(self):
        return {"lost_replicas": int(self._left < 0 and self._loses_replica)}


def run(folder, *overrides, repeats=1, system="Queue", program=PROGRAM):
    (folder / "chat.py").write_text(program)
    own = [
        "workload=custom",
        "workload.path=chat.py",
        "system=custom",
        f"system._target_={__name__}.{system}",
    ]
    done = call("run", *overrides, *own, f"repeats={repeats}", "out=out", cwd=folder)
    return done, capacity_rows(load_cells(folder / "out")[0])


MORE_THAN_THE_FIRST_ROOM = pytest.param(["+system.slots=72", "+system.seconds=12"], marks=pytest.mark.slow)


@pytest.mark.parametrize("server", [[], MORE_THAN_THE_FIRST_ROOM])
def test_the_search_finds_the_rate_that_the_server_can_do(tmp_path, server):
    target = ["target.ttft=600", "target.rate=20", "price_per_hour=2", *SMALL]
    done, (row,) = run(tmp_path, "mode=search", *target, *server, program=BRIEF)
    result, _ = read_result(tmp_path / "out")
    metrics, (low, high) = result["metrics"], map(float, row["Interval"].split(" to "))
    assert 5.5 < metrics["capacity"] == low < high < 6.6
    assert (metrics["hit_rate"], metrics["attainment"]) == (0, 1)  # No pass found another in the cache.
    assert metrics["goodput"] == pytest.approx(metrics["programs_per_s"])
    assert metrics["cost_per_million_tokens"] == pytest.approx(2e6 / 3600 / (100 * metrics["goodput"]))
    assert row["Replicas"] in done.stdout
    assert row["Replicas"] == "4 for 20 a second, at 8 an hour"


@pytest.mark.slow
def test_a_tighter_target_and_burstier_arrivals_each_lower_it(tmp_path):
    _, rows = run(
        tmp_path, "-m", "mode=search", "target.ttft=2,0.5", "burstiness=1,0.2", "steady.programs=20"
    )
    loose, loose_in_bursts, tight, tight_in_bursts = (float(row["Highest rate"]) for row in rows)
    assert loose > max(tight, loose_in_bursts) >= min(tight, loose_in_bursts) > tight_in_bursts


def test_a_rate_that_only_a_short_run_gets_through_is_not_kept(tmp_path):
    _, (row,) = run(tmp_path, "mode=arrivals", "rate=6.6", "target.ttft=1", *SMALL, program=BRIEF)
    steps = read_result(tmp_path / "out")[0]["repeats"][0]["steps"]
    assert [(step["verdict"] == "ok", "is_tentative" in step) for step in steps] == [
        (True, True),
        (False, False),
    ]
    assert "Interval" not in row


@pytest.mark.parametrize(("rate", "completed"), [(2, 2), (60, 6)])
def test_one_long_pause_changes_neither_throughput_nor_cost(tmp_path, rate, completed):
    program = BRIEF.replace("ignore_eos=True)", "ignore_eos=True) + sgl.pause(3600 * (n == 7))")
    load = ["mode=arrivals", f"rate={rate}", "target.ttft=600", "price_per_hour=3.6", *SMALL]
    run(tmp_path, *load, program=program)
    metrics = read_result(tmp_path / "out")[0]["metrics"]
    figures = [metrics["programs_per_s"], metrics["goodput"], 10 / metrics["cost_per_million_tokens"]]
    assert figures == pytest.approx([completed] * 3, rel=0.02)


def test_a_rate_that_was_slower_than_a_higher_one_is_tried_again(tmp_path):
    search = ["mode=search", "target.ttft=2", *SMALL, "+system.flushes=3"]
    _, (row,) = run(tmp_path, *search, system="Stalling", program=BRIEF)
    _, _, stalled, again, *_ = read_result(tmp_path / "out")[0]["repeats"][0]["steps"]
    assert (stalled["rate"], stalled["ttft_s"]["p95"] > 50) == (again["rate"], True)
    assert 5 < float(row["Highest rate"]) < 7


def test_a_sweep_that_kept_a_higher_rate_than_it_missed_has_a_wide_interval(tmp_path):
    rates = ["-m", "mode=arrivals", "rate=0.5,1,9", "target.ttft=2", *SMALL]
    _, (row,) = run(tmp_path, *rates, "+system.flushes=1", system="Stalling", program=BRIEF)
    assert (row["Highest rate"], row["Interval"], "ERRATIC" in row["Notes"]) == ("not known", "0 to 9", True)


@pytest.mark.parametrize(
    "limit", [["target.tpot=0.001"], ["target.seconds=0.001", "target.metric=tpot_s.p95"]]
)
def test_a_limit_on_later_tokens_does_not_bind_replies_of_one(tmp_path, limit):
    load = ["mode=arrivals", "rate=1", *limit, *SMALL, "+system.writes=1"]
    _, (row,) = run(tmp_path, *load, program=BRIEF.replace("max_tokens=10", "max_tokens=1"))
    assert row["Highest rate"] == "1 or more"


@pytest.mark.parametrize(
    ("tokens", "pool", "advice"),
    [(10**5, "null", "context"), (200, 100, "more ranks")],
    ids=["context", "pool"],
)
def test_a_log_that_does_not_fit_is_refused_before_any_rate(tiny_model, tmp_path, tokens, pool, advice):
    records = ({"input_tokens": tokens if n == 30 else 8, "output_tokens": 2} for n in range(40))
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    system = [
        "system=simulated",
        "system.hardware=a10g",
        f"system.kv_tokens={pool}",
        f"model.path={tiny_model}",
    ]
    search = ["workload=trace", "workload.path=log.jsonl", "mode=search", "target.ttft=1", "price_per_hour=1"]
    done = call("run", *system, *search, "out=out", cwd=tmp_path)
    result, programs = read_result(tmp_path / "out")
    assert (done.returncode, len(programs), result["metrics"]["capacity"]) == (1, 1, None)
    assert (advice in done.stderr, "shrink" in done.stderr) == (True, advice == "context")
    assert "cost" not in (done.stdout + str(result["metrics"])).lower()


def test_a_search_ends_at_a_program_that_fails_at_any_rate(tmp_path):
    program = PROGRAM.replace("    for turn", "    assert n != 6\n    for turn")
    done, _ = run(tmp_path, "mode=search", "target.ttft=9", "price_per_hour=1", repeats=3, program=program)
    (repeat,) = read_result(tmp_path / "out")[0]["repeats"]
    assert (done.returncode, len(repeat["steps"]), "Cost" in done.stdout) == (1, 2, False)


@pytest.mark.parametrize("loses_replica", [False, True])
def test_a_system_that_breaks_down_in_a_search_gets_no_capacity(tmp_path, loses_replica):
    fault = ["+system.calls=150", f"+system.loses_replica={loses_replica}"]
    done, (row,) = run(
        tmp_path, "mode=search", "target.ttft=2", *SMALL, *fault, system="Mortal", program=BRIEF
    )
    result, _ = read_result(tmp_path / "out")
    assert (result["metrics"]["capacity"], row["Highest rate"]) == (None, "none")
    assert (result["status"], done.returncode) == (("partial", 0) if loses_replica else ("failed", 1))
    assert ("replicas LOST" in row["Notes"]) == loses_replica


@pytest.mark.parametrize(("calls", "lost"), [(0, [1, 1]), (15, [0, 1, 0])], ids=["warm-up", "repeat"])
def test_a_lost_replica_is_counted_once_and_the_next_repeat_has_it_back(tmp_path, calls, lost):
    fault = [f"+system.calls={calls}", "+system.loses_replica=true"]
    run(tmp_path, *fault, system="Mortal", program=BRIEF, repeats=len(lost))
    assert load_cells(tmp_path / "out")[0][0].tally("lost_replicas") == lost


def test_a_rate_that_ended_early_costs_the_others_no_round():
    def at(rate, *verdicts):
        load = {"mode": "arrivals", "rate": rate, "target": {"ttft": 1, "share": 0.9, "seconds": None}}
        cell = made_up([rate] * len(verdicts), config=load | {"price_per_hour": None})
        for repeat, verdict in zip(cell.result["repeats"], verdicts, strict=True):
            repeat["steps"] = [{"rate": rate, "verdict": verdict}]
        return cell

    (row,) = capacity_rows([at(1, *["ok"] * 3), at(2, "ok", "target", "target"), at(3, "failures")])
    assert (row["Highest rate"], row["Interval"]) == ("1", "1 to 3")


def test_two_searches_that_played_more_and_fewer_programs_did_no_unequal_work():
    search = {"mode": "search", "target": {"ttft": 1}}
    ours = made_up([1], config=search, capacity=1, output_tokens=100, roofline={"limit_s": 9})
    theirs = made_up([2], system={"name": "vllm"}, config=search, capacity=2, output_tokens=200)
    _, row = comparison_rows([ours, theirs])
    assert ("UNEQUAL" in row["Notes"], row["Share of roofline"]) == (False, "n/a")


def test_a_target_that_an_idle_server_misses_has_no_capacity(tmp_path):
    _, (row,) = run(tmp_path, "mode=search", "target.ttft=1", "target.tpot=0.001")
    assert (row["Highest rate"], row["Notes"].split(";")[0]) == ("none", "one at a time: missed the target")
    assert read_result(tmp_path / "out")[0]["metrics"]["capacity"] == 0


def test_a_short_log_is_no_burst_that_any_rate_gets_through(tmp_path):
    rates = ["-m", "mode=arrivals", "rate=10,1000", "target.seconds=600"]
    _, (row,) = run(tmp_path, *rates)
    assert row["Highest rate"] == "about 3 at most"
    (axes,) = load_figure(load_cells(tmp_path / "out")[0]).axes
    tried, kept, limit = axes.lines
    assert (list(tried.get_xdata()), len(kept.get_xdata()), limit.get_ydata()[0]) == ([10, 1000], 0, 600)
    assert all(cell.result["counts"]["programs"] < 300 for cell in load_cells(tmp_path / "out")[0])


@pytest.mark.parametrize(
    ("fault", "note"),
    [("+system.writes=10,1", "UNEQUAL WORK"), ("+system.is_broken=false,true", "did not start")],
)
def test_a_server_that_writes_less_or_never_ran_gets_no_capacity(tmp_path, fault, note):
    _, (sound, faulty) = run(
        tmp_path, "-m", "mode=arrivals", "rate=1", "target.ttft=5", *SMALL, fault, program=BRIEF
    )
    assert (sound["Highest rate"], faulty["Highest rate"], note in faulty["Notes"]) == (
        "1 or more",
        "none",
        True,
    )


def test_goodput_turns_tenants_and_time_in_the_system(tmp_path):
    """Eight calls queue for one slot of a second: their first tokens come after 0.5, 1.5 ... 7.5 s."""
    run(tmp_path, "+system.seconds=1", "target.ttft=3")
    result, programs = read_result(tmp_path / "out")
    assert (result["metrics"]["attainment"], result["metrics"]["goodput"]) == (3 / 16, 3 / 16.25)
    assert [turn["ttft_mean_s"] for turn in result["by_turn"].values()] == [4, 7.25]
    assert {name: one["latency_mean_s"] for name, one in result["by_tenant"].items()} == {
        "a": 12.25,
        "b": 13.25,
    }
    assert (programs[0]["tenant"], programs[0]["latency_s"], programs[0]["in_system_s"]) == ("a", 9.25, 8.75)


@pytest.mark.parametrize(("cache", "warm"), [("warm", 1), ("flushed", None)])
def test_cold_and_warm_repeats_stand_apart(tmp_path, cache, warm):
    done, _ = run(tmp_path, f"+system.cache={cache}", repeats=2)
    result, _ = read_result(tmp_path / "out")
    assert (result["metrics"]["hit_rate"], result.get("warm", {}).get("metrics", {}).get("hit_rate")) == (
        0,
        warm,
    )
    assert ("Warm" in done.stdout) == bool(warm)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("mode=search", "needs a limit"),
        ("target.rate=5", "go with mode=search"),
        ("burstiness=0.5", "is for mode=arrivals"),
        ("target.ttft=-1", "target.ttft must be above 0"),
        ("target.share=90", "at most 1"),
    ],
)
def test_a_load_that_makes_no_sense_is_refused(tmp_path, overrides, cause):
    done = call("run", overrides, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr) == (1, True)


@pytest.mark.slow
def test_a_real_server_gets_a_looped_load_and_a_cold_cache_in_each_repeat(tiny_engine, tmp_path):
    shape = ["workload=shared_prefix", "workload.size=4", "workload.shared=40", "workload.output=8"]
    load = ["mode=arrivals", "rate=2", "target.ttft=600", "steady.programs=10", "steady.seconds=0.1"]
    with serving(tiny_engine) as url:
        server = ["system=openai", f"system.base_url={url}/v1", f"system.flush_url={url}/flush_cache"]
        done = call("run", *shape, *load, *server, "repeats=2", "out=out", cwd=tmp_path)
    result, programs = read_result(tmp_path / "out")
    assert (done.returncode, result["model"]["path"]) == (0, tiny_engine.info().model["path"])
    assert result["counts"]["programs"] >= 10
    for repeat in (0, 1):  # Whichever came first found nothing, and no later pass found its own prompt.
        lines = [line for line in programs if line["repeat"] == repeat]
        assert min(line["cached_tokens"] for line in lines[:4]) == 0
        assert all(line["cached_tokens"] < line["prompt_tokens"] - 10 for line in lines)
