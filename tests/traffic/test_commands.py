"""A user's own log, program and system, through the commands."""

import json
import os
import random
import re
import sys
from pathlib import Path

import pytest

from sglang_repro.traffic.layout.synthetic_text import words
from tests.support.checkpoints import SMOLLM2
from tests.support.commands import call, read_result, run, stated_ceilings
from tests.support.logs import FAULTS, chat_log, write_log
from tests.support.servers import scripted_server

# SmolLM2's tokenizer, on weights small enough to replay a log at once.
SMALL = [
    "model=llama-2-7b",
    "model.random_weights=true",
    "model.shape.hidden_size=64",
    "model.shape.intermediate_size=64",
    "model.shape.num_hidden_layers=1",
    "system.kv_tokens=60000",
]


@pytest.fixture
def examples(tmp_path):
    """The files that the docs show."""
    page = "".join(
        (Path(__file__).parents[2] / "docs" / f"{n}.md").read_text() for n in ("traffic", "extending")
    )
    for name, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(source)


def explained(folder, *arguments):
    done = call("explain", *arguments, "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def draw_no_more(monkeypatch):
    """A second page has the same figures, which take most of its time."""
    monkeypatch.setattr("sglang_repro.analysis.report.traffic_page.as_png", lambda _: None)


def measured(folder, *overrides):
    done = call("run", "repeats=1", "out=out", *overrides, cwd=folder)
    assert done.returncode == 0, done.stderr
    return read_result(folder / "out")


def test_replies_are_priced_and_those_of_unknown_length_are_named(tmp_path):
    log = write_log(tmp_path / "log.jsonl", [{"prompt": "a", "output_tokens": 500}, {"prompt": "b"}])
    plain, priced = (
        explained(tmp_path, log, "--prices", "1", "1", *more) for more in ([], ["--output-price=2"])
    )
    assert priced["cost"] - plain["cost"] == pytest.approx(500 * 2 / 1e6)
    assert plain["warnings"] == []
    assert priced["warnings"] == ["1 request logged no reply's length, so the cost leaves that out"]


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_the_top_finding_names_the_fault_and_the_engine_bears_out_the_prediction(tmp_path, fault):
    log = write_log(tmp_path / "log.jsonl", chat_log(fault, conversations=8, turns=4))
    found = explained(tmp_path, log, "--model", SMOLLM2)
    assert [finding["kind"] for finding in found["findings"][:1]] == [fault] * bool(fault)
    assert all(one["hit_rate_if_fixed"] > found["optimal_hit_rate"] for one in found["findings"])
    result, programs = measured(tmp_path, *SMALL, "workload=trace", f"workload.path={log}")
    assert result["counts"]["prompt_tokens"] == found["prompt_tokens"]
    assert result["metrics"]["hit_rate"] == pytest.approx(found["optimal_hit_rate"], abs=0.02)
    assert all(value.startswith("sha256") for line in programs for value in line["variables"].values())
    assert "help desk" not in (tmp_path / "out" / "result.json").read_text()


def test_a_fix_is_made_whichever_of_many_templates_follows_the_fault(tmp_path):
    templates = [words(random.Random(number), 200) for number in range(20)]
    parts = [(f" It is 10:{n // 60:02}:{n % 60:02}.", f" {templates[n % 20]}") for n in range(200)]
    faulty, fixed = (
        explained(
            tmp_path,
            write_log(tmp_path / "log", [{"prompt": "Hi." + "".join(one[::order])} for one in parts]),
        )
        for order in (1, -1)
    )
    assert faulty["findings"][0]["hit_rate_if_fixed"] == pytest.approx(fixed["optimal_hit_rate"], abs=0.03)


def test_the_curve_predicts_a_small_pool(tmp_path):
    records = chat_log(conversations=8)
    by_turn = [
        record | {"session_id": 1, "timestamp": None} for turn in range(3) for record in records[turn::3]
    ]
    found = explained(tmp_path, log := write_log(tmp_path / "log.jsonl", by_turn))
    size, rate = next(
        point
        for point in zip(found["cache_tokens"], found["hit_rate_by_page_size"]["1"], strict=True)
        if point[0] > 1000
    )
    result, _ = measured(
        tmp_path, *SMALL, "workload=trace", f"workload.path={log}", f"system.kv_tokens={size}"
    )
    assert rate < found["optimal_hit_rate"] - 0.05
    assert result["metrics"]["hit_rate"] == pytest.approx(rate, abs=0.02)
    assert result["metrics"]["hit_rate"] < result["metrics"]["offline_hit_rate"] < found["optimal_hit_rate"]


def test_the_gate_fails_when_a_prompt_change_breaks_caching(tmp_path):
    clean, broken = (write_log(tmp_path / str(fault), chat_log(fault)) for fault in (None, "timestamp"))
    (tmp_path / "before.json").write_text(json.dumps(explained(tmp_path, clean)))
    for gate in (["--baseline", "before.json"], ["--min-hit-rate", 0.7]):
        assert [call("explain", log, *gate, cwd=tmp_path).returncode for log in (clean, broken)] == [0, 1]
    assert call("explain", "nowhere", "--min-hit-rate", 0.7, cwd=tmp_path).returncode == 2


def test_a_log_of_lengths_is_described_and_has_no_hit_rate(tmp_path):
    log = write_log(tmp_path / "log", [{"input_length": length, "output_length": 1} for length in (10, 9000)])
    found = explained(tmp_path, log, "--html", "page", "--model", "smollm2-135m")
    assert (found["optimal_hit_rate"], found["prompt_tokens"], found["read"]["too_long"]) == (None, 9010, 1)
    assert "nothing on prefixes" in (tmp_path / "page").read_text()


def test_the_page_replaces_only_an_earlier_page(tmp_path, tiny_model, monkeypatch):
    log = write_log(tmp_path / "a.jsonl", [{"hash_ids": [block]} for block in (7, 7 + 2**32)])
    for _ in range(2):
        assert explained(tmp_path, log, "--model", tiny_model, "--html", "page")["optimal_hit_rate"] == 0
        draw_no_more(monkeypatch)
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "other.html").write_text("<!doctype html><title>Mine</title>")
    for name in ("a.jsonl", "empty.jsonl", "other.html"):
        before = (tmp_path / name).read_bytes()
        done = call("explain", "--html", name, log, cwd=tmp_path)
        assert (done.returncode, "would replace" in done.stderr) == (2, True)
        assert (tmp_path / name).read_bytes() == before


def test_an_expiry_that_hangs_on_the_unit_of_time_is_refused(tmp_path, tiny_model):
    log = write_log(tmp_path / "log", [{"prompt": " day" * 99, "timestamp": time} for time in (0, 3000)])
    assert "--time-unit" in call("explain", log, "--model", tiny_model, cwd=tmp_path).stderr


def test_a_terminal_that_has_only_ascii_gets_the_report(tmp_path):
    log, command = write_log(tmp_path / "log", chat_log("timestamp")), [sys.executable, "-m", "sglang_repro"]
    done = run("explain", log, cwd=tmp_path, command=command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "\\xab" in done.stdout) == (0, True), done.stderr


def test_the_page_has_no_text_of_the_log_unless_asked_and_then_escapes_it(tmp_path, monkeypatch):
    log = write_log(tmp_path / "log", chat_log("timestamp"))
    log.write_text(log.read_text().replace("It is", "<b>"))
    for name, options in (("hashed", []), ("kept", ["--keep-text"])):
        assert call("explain", log, "--html", name, *options, cwd=tmp_path).returncode == 0
        draw_no_more(monkeypatch)
    hashed, kept = ((tmp_path / name).read_text() for name in ("hashed", "kept"))
    assert (hashed.count("<img"), "&lt;b&gt;" in hashed) == (2, False)
    assert "sha256" not in hashed  # A short excerpt could be guessed from its hash.
    assert ("&lt;b&gt;" in kept, "<b>" in kept) == (True, False)


@pytest.mark.usefixtures("examples")
def test_a_program_from_outside_is_measured_and_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("sglang_repro.runtime.simulation.cost.measure_ceilings", stated_ceilings)
    result, programs = measured(tmp_path, "workload=custom", "workload.path=my_agent.py")
    right = [
        line["variables"]["team"] == team
        for line, team in zip(programs, ["billing", "outage", "billing"], strict=True)
    ]
    assert result["metrics"]["accuracy"] == sum(right) / 3
    assert explained(tmp_path, "my_agent.py")["optimal_hit_rate"] == pytest.approx(
        result["metrics"]["hit_rate"], abs=0.02
    )


def test_a_broken_program_is_named_by_its_line(tmp_path):
    (tmp_path / "broken.py").write_text("inputs = []\n1 / 0\n")
    done = call("run", "workload=custom", "workload.path=broken.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (
        1,
        "error: broken.py, line 2: ZeroDivisionError: division by zero\n",
    )


@pytest.mark.usefixtures("examples")
def test_a_system_from_outside_is_measured(tmp_path):
    own = ["system=custom", "system._target_=my_system.Parrot", "+system.word=A", "data.sample=true"]
    result, programs = measured(tmp_path, *own)
    assert {line["variables"]["answer"].strip() for line in programs} == {"A"}
    assert (result["counts"]["output_tokens"], result["metrics"]["hit_rate"]) == (32, None)


def test_prompts_go_as_logged_in_order_and_at_their_times_and_a_silent_server_gets_its_flag(tmp_path):
    records, seen = chat_log(conversations=2, rules=5), []
    log = write_log(tmp_path / "log", [{key: one[key] for key in one if key != "tools"} for one in records])

    def respond(path, body):
        if body is None:
            return 404, {}
        seen.append(body["messages"])
        choice = {"index": 0, "message": {"content": "Other words"}, "finish_reason": "length"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}

    with scripted_server(respond) as url:
        server = ["system=openai", f"system.base_url={url}", "system.stream=false", "repeats=1", "out=out"]
        timed = ["workload=trace", f"workload.path={log}", "workload.timed=true", "workload.time_unit=ms"]
        done = call("run", "-m", *server, *timed, cwd=tmp_path)
    assert "--enable-prompt-tokens-details" in done.stdout
    logged = [record["messages"] for record in records]
    for conversation in (logged[:3], logged[3:]):
        assert [messages for messages in seen if messages in conversation] == conversation
    first, second = read_result(tmp_path / "out" / "0_trace_openai")[1]
    assert second["start_s"] == pytest.approx(0.183)
    assert first["latency_s"] >= 0.122


GREETER = """
import sglang_repro as sgl

class Echo(sgl.SimpleBackend):
    def generate(self, request):
        return sgl.Generation(request.prompt, "stop", sgl.Usage())

@sgl.function
def greet(s, name, word, data="!"):
    s += f"{word} {name}{data}" + sgl.gen("echo")

def inputs(count=1):
    return [{"name": str(number)} for number in range(count)]
"""
GREET = ["workload=custom", "workload.path=greeter.py", "system=custom", "system._target_=greeter.Echo"]


def test_parameters_reach_the_inputs_and_the_program_and_tell_sweeps_apart(tmp_path):
    (tmp_path / "greeter.py").write_text(GREETER)
    sweep = ["-m", *GREET, "repeats=1", "out=out", "+workload.count=2", "+workload.word=Hi,Ho"]
    assert "custom word=Ho" in call("run", *sweep, cwd=tmp_path).stdout
    _, programs = read_result(tmp_path / "out" / "1_custom_custom")
    assert [line["variables"]["echo"] for line in programs] == ["Ho 0!", "Ho 1!"]
    assert "another workload" in call("run", *sweep, "resume=true", "+workload.data=x", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("overrides", "addition", "named"),
    [
        (["+workload.wrod=Hi"], "", "workload.wrod: greet() in greeter.py has no such parameter"),
        (["+workload.word=Hi", "+workload.s=1"], "", "workload.s: "),
        ([], "", "input 1: greet(): missing a required argument: 'word'"),
        (["+workload.count=many"], "", "greeter.py, line 13: TypeError"),
        ([], "def inputs(rows): ...", "'rows'"),
        (["+workload.word=Hi"], "inputs = [{'name': 'a', 'age': 3}]", "'age'"),
        (["+workload.word=Hi"], "needs = 'regex'", "`needs` must be a list"),
        (["+workload.word=Hi"], "def is_correct(_, variables): variables['x']", "line 14: KeyError: 'x'"),
    ],
)
def test_a_mistake_in_a_custom_workload_is_one_line_that_names_it(tmp_path, overrides, addition, named):
    (tmp_path / "greeter.py").write_text(GREETER + addition)
    done = call("run", *GREET, *overrides, "repeats=1", "out=out", cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, named in line) == (1, True), line
