"""The record of every call, the timeline, and what the report makes of them."""

import json
import shutil

import pytest

import sglang_repro as sgl
from sglang_repro.harness.load.latency import inter_token_latency
from sglang_repro.harness.measure.call_lines import phases
from sglang_repro.protocol import CallRecord, Service
from tests.support.commands import call, read_result
from tests.support.results import FORMAT_1

PHASES = ["queue_s", "prefill_s", "transfer_s", "preempted_s", "decode_s"]


@pytest.fixture(scope="module")
def profiled(tiny_model, tmp_path_factory):
    """Two replicas whose pools are too small, on a log with a tenant and a prompt that must stay private."""
    folder = tmp_path_factory.mktemp("calls")
    lines = [{"prompt": f"{n} Zanzibar " * 6, "output_tokens": 60, "tenant": "Acme"} for n in range(8)]
    (folder / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    system = ["system=simulated", "system.hardware=a10g", "system.replicas=2", "system.kv_tokens=250"]
    workload = ["workload=trace", "workload.path=log.jsonl", "workload.keep_text=true"]
    done = call(
        "run",
        f"model.path={tiny_model}",
        *system,
        *workload,
        "repeats=1",
        "profile=true",
        "out=out",
        cwd=folder,
    )
    assert done.returncode == 0, done.stderr
    return folder


def test_the_calls_add_up_to_the_result(profiled):
    (result, programs), calls = read_result(profiled / "out"), sgl.load_calls(profiled / "out")
    counts, metrics = result["counts"], result["metrics"]
    assert list(calls["program"]) == [line["id"] for line in programs]
    for name in ("prompt_tokens", "cached_tokens", "output_tokens", "preemptions"):
        assert calls[name].sum() == counts[name]
    assert list(calls["replica"].value_counts().sort_index()) == counts["calls_per_replica"]
    assert list(calls[PHASES].sum(axis=1)) == pytest.approx(list(calls["latency_s"]))
    assert calls["ttft_s"].mean() == pytest.approx(metrics["ttft_s"]["mean"])
    assert calls["max_itl_s"].max() == metrics["itl_s"]["max"] > 5 * metrics["itl_s"]["p50"]
    assert calls.loc[calls["max_itl_s"].idxmax(), "preempted_s"] > 0


def test_the_timeline_has_every_call_and_every_step_of_every_replica(profiled):
    counts = read_result(profiled / "out")[0]["counts"]
    events = json.loads((profiled / "out" / "profile.json").read_text())["traceEvents"]
    counters = [event for event in events if event["ph"] == "C"]
    assert {event["name"] for event in counters} == {"replica 0", "replica 1"}
    assert len(counters) == sum(event["name"] == "model" for event in events) == counts["forward_passes"]
    assert sum(event["name"] == "call" for event in events) == counts["calls"]
    total = {name: sum(event["args"][name] for event in counters) for name in counters[0]["args"]}
    assert total["prefill_tokens"] + total["decode_tokens"] == counts["computed_tokens"]
    assert total["evicted_tokens"] == counts["evicted_tokens"] > 0


def test_the_report_draws_them_and_a_published_one_has_neither(profiled):
    assert call("report", "out", cwd=profiled).returncode == 0
    page = (profiled / "out" / "report" / "index.html").read_text()
    assert all(words in page for words in ("timeline of repeat 0", "the slowest calls", "Preempted (s)"))
    for name in ("calls.jsonl", "profile.json"):
        assert not any(word in (profiled / "out" / name).read_text() for word in ("Acme", "Zanzibar"))
    assert call("report", "out", "--publish", "public", cwd=profiled).returncode == 0
    assert not [
        file for file in (profiled / "public").rglob("*") if file.name in ("calls.jsonl", "profile.json")
    ]
    assert "slowest" not in (profiled / "public" / "report" / "index.html").read_text()


def test_missing_and_damaged_records_are_named(profiled, tmp_path):
    with pytest.raises(ValueError, match="no record of calls"):
        sgl.load_calls(FORMAT_1)
    shutil.copytree(profiled / "out", tmp_path / "out", ignore=shutil.ignore_patterns("report"))
    (file := tmp_path / "out" / "calls.jsonl").write_text(file.read_text()[:-30])
    with pytest.raises(ValueError, match=r"calls\.jsonl is damaged"):
        sgl.load_calls(tmp_path / "out")


def test_a_calls_phases_follow_each_other():
    service = Service(0, (1, 2, 4, 9, 12), transfer=(5, 7))
    reply = sgl.Generation("", "length", sgl.Usage(), first_token_at=8, service=service)
    assert list(phases(CallRecord(reply, 0, 15))) == [
        *[("queue", 0, 1), ("prefill", 1, 2), ("preempted", 2, 4), ("prefill", 4, 5), ("transfer", 5, 7)],
        *[("prefill", 7, 8), ("decode", 8, 9), ("preempted", 9, 12), ("decode", 12, 15)],
    ]


def test_one_stall_shows_in_the_longest_gap_and_no_gap_spans_two_calls():
    times = [[*range(1000), 1027], [5000, 5001], []]
    calls = [CallRecord(sgl.Generation("", "length", sgl.Usage(), token_times=one), 0, 0) for one in times]
    assert [inter_token_latency(calls)[name] for name in ("p99", "max")] == [1, 28]
    assert set(inter_token_latency(calls[2:]).values()) == {None}
