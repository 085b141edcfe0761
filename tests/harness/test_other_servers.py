"""What a result says when the server, or the client, did not do as it was asked."""

import itertools
import threading
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import pytest

import sglang_repro as sgl
from sglang_repro.harness.data.workload import Task
from sglang_repro.harness.load.driver import Outcome, Repeat, run_repeat
from sglang_repro.harness.measure.warnings import warnings_of
from sglang_repro.harness.sweep import alternating
from sglang_repro.protocol import SamplingParams, finished
from sglang_repro.results.migrations import warning_kinds
from tests.lang.backends.scripted_api import forever, refusal, scripted_api, words
from tests.support.commands import call, read_result
from tests.support.servers import scripted_server

SHAPE = ["workload=shared_prefix", "workload.size=3", "workload.shared=4", "workload.output=64"]


def measured(respond, folder, *overrides):
    with scripted_api(respond) as (url, _):
        own = ["system=openai", f"system.base_url={url}", "repeats=1", "out=out"]
        done = call("run", *own, *overrides, cwd=folder)
    result, programs = read_result(folder / "out")
    assert all(warning in done.stderr for warning in result["warnings"])
    return done, result, programs


def said(result, words):
    return sum(words in warning for warning in result["warnings"])


def obedient(body):
    return words(body["max_tokens"]) if body.get("stream") else {}


def every_third_refused():
    numbers = itertools.count()

    def respond(body):
        is_refused = body["max_tokens"] == 64 and next(numbers) % 3 == 0
        return refusal(503) if is_refused else obedient(body)

    return respond


def test_a_server_that_ignores_ignore_eos_is_flagged_once_and_alone(tmp_path):
    done, result, _ = measured(lambda _: words(3, "stop"), tmp_path, *SHAPE, "repeats=2")
    assert (done.returncode, said(result, "In 3 of 3 calls, the system ignored ignore_eos")) == (0, 1)
    kinds = result.pop("warning_kinds")
    assert ("unequal work" in kinds, warning_kinds(result)) == (True, kinds)  # An older file has only texts.


def test_a_server_that_ignores_the_regex_is_flagged(tmp_path):
    shape = ["workload=json_object", "workload.size=2", "data.sample=true"]
    done, result, _ = measured(obedient, tmp_path, *shape)
    assert (done.returncode, result["status"], said(result, "ignored the regex")) == (1, "failed", 1)


@pytest.mark.parametrize(
    ("sampling", "reply", "warning"),
    [
        ({}, ("a", "stop", 3), None),
        ({"ignore_eos": True}, ("a", "length", 8), None),
        ({"ignore_eos": True, "stop": ("\n",)}, ("a", "stop", 3), None),
        ({"ignore_eos": True}, ("a", "stop", None), "ignored ignore_eos"),
        ({}, ("a", "length", 4), "short of max_tokens"),
        ({}, ("a", "stop", 20), "ignored max_tokens"),
        ({"stop": ("\n",)}, ("a\nb", "length", 8), "ignored a stop"),
        ({"regex": "[0-9]+"}, ("a", "stop", 1), "ignored the regex"),
    ],
)
def test_any_system_is_held_to_what_was_asked(sampling, reply, warning):
    text, reason, count = reply
    answer = finished(sgl.Generation(text, reason, sgl.Usage(1, 0, count)))
    repeat = Repeat([], 0, False, {}, asked=[(SamplingParams(8, **sampling), answer)])
    assert [warning in one.text for _, one in warnings_of(repeat, 1)] == [True] * bool(warning)


def test_retries_are_counted_and_shown(tmp_path):
    done, result, _ = measured(every_third_refused(), tmp_path, *SHAPE, "mode=latency", "repeats=2")
    assert [repeat["counts"]["retried_calls"] for repeat in result["repeats"]] == [2, 1]
    assert (result["counts"]["retried_calls"], "3 calls retried" in done.stdout) == (2, True)
    assert (said(result, "Latencies include"), said(result, "unequal work")) == (2, 0)


def test_a_comparison_of_servers_stores_and_shows_their_retries(tmp_path, monkeypatch):
    monkeypatch.setattr(alternating, "_run", lambda command: call("run", *command[3:], cwd=tmp_path))
    monkeypatch.setattr("sglang_repro.command._configs_without_secrets", nullcontext)  # It does not nest.
    with scripted_api(obedient) as (old, _), scripted_api(every_third_refused()) as (new, _):
        options = ["--rounds", 3, "--least-slowdown", "inf", "--out", "out", *SHAPE, "mode=latency"]
        done = call("compare", "--servers", old, new, *options, cwd=tmp_path)
    cells = sorted(tmp_path.glob("out/*/result.json"))
    assert [read_result(cell.parent)[0]["counts"]["retried_calls"] for cell in cells] == [0, 2]
    assert "Calls retried: 2" in done.stderr


def test_each_server_of_a_sweep_is_flushed_or_the_sweep_is_refused(tmp_path):
    with ExitStack() as stack:
        paths = [[], []]
        old, new = (
            stack.enter_context(scripted_server(lambda path, _, own=own: (own.append(path) or 200, {})))
            for own in paths
        )
        sweep = ["-m", "system=openai", f"system.base_url='{old}/v1','{new}/v1'", "repeats=1", *SHAPE]
        refused = call("run", *sweep, f"system.flush_url={new}/flush", "out=a", cwd=tmp_path)
        assert ("only one of the servers" in refused.stderr, paths) == (True, [[], []])
        call("run", *sweep, "system.flush_url=/flush", "out=b", cwd=tmp_path)
    assert [own.count("/flush") for own in paths] == [1, 1]


def test_a_sweep_fails_if_no_program_ended_in_time(tmp_path):
    with scripted_api(lambda body: forever() if body["max_tokens"] == 64 else obedient(body)) as (url, _):
        own = ["system=openai", f"system.base_url={url}", "time_cap=0.1"]
        done = call("run", "-m", *own, *SHAPE, cwd=tmp_path)
    assert (done.returncode, "no program ended" in done.stderr) == (1, True)


def test_the_time_cap_holds_for_the_warm_up_too(tmp_path):
    done, result, programs = measured(lambda _: forever(), tmp_path, *SHAPE, "time_cap=0.1")
    assert (done.returncode, result["status"], programs, said(result, "cut the warm-up")) == (
        1,
        "partial",
        [],
        1,
    )


@pytest.mark.parametrize("limit", ["system.timeout=1", "time_cap=0.4"])
def test_what_came_before_a_hang_is_kept(tmp_path, limit):
    replies = [refusal(429), words(64), words(64)]

    def respond(body):
        return obedient(body) if body["max_tokens"] != 64 else replies.pop(0) if replies else forever()

    _, result, programs = measured(respond, tmp_path, *SHAPE, limit)
    assert (result["status"], result["counts"]["retried_calls"]) == ("partial", 1)
    assert sum(not line["error"] for line in programs) == 2


CALM = Repeat([Outcome(None, {}, [], 0, 10, None)], 0, False, {}, {"client": 0.2}, cpu_s=3)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"cpu_s": 9.5}, "busy for 95%"),
        ({"cpu_s": 9.5, "seconds_in": {}}, None),
        ({"seconds_in": {"client": 8}}, "busy for 80%"),
        ({"started_at": -3}, "3.0 s to start"),
        (
            {"outcomes": [replace(CALM.outcomes[0], late_s=late) for late in (0.001, 2)]},
            "1 programs started up to 2.0 s late",
        ),
    ],
)
def test_the_client_says_when_it_was_the_bottleneck(change, reason):
    warnings = [one.text for _, one in warnings_of(replace(CALM, **change), 1)]
    assert ["bottleneck" in one and reason in one for one in warnings] == [True] * bool(reason)


def test_more_connections_than_the_process_may_open_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (100, 100))
    monkeypatch.setattr("resource.setrlimit", lambda *_: None)
    with scripted_api(obedient) as (url, _):
        own = ["system=openai", f"system.base_url={url}", "workload.size=200", "concurrency=200"]
        done = call("run", *SHAPE, *own, cwd=tmp_path)
    assert (done.returncode, "ulimit -n" in done.stderr) == (1, True)


def test_a_simple_back_end_gets_all_the_load():
    everyone = threading.Barrier(300, timeout=60)

    class Waiting(sgl.SimpleBackend):
        def generate(self, request):
            everyone.wait()
            return sgl.Generation("", "stop", sgl.Usage())

    tasks = [Task(str(n), sgl.function(lambda s: s.__iadd__(sgl.gen())), {}) for n in range(300)]
    repeat = run_repeat(tasks, backend := Waiting(), 300, "test")
    backend.shutdown()
    assert [outcome.error for outcome in repeat.outcomes] == [None] * 300
