"""Replays on the simulator, whose clock is virtual."""

from itertools import pairwise

import pytest

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload
from sglang_repro.harness.load.cache_busting import CacheBuster
from sglang_repro.harness.load.driver import run_repeat
from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.lang.interpreter import Environment
from sglang_repro.lang.run import run_all
from sglang_repro.protocol import Generation, Usage, finished
from sglang_repro.runtime.simulation.engine import SimulatedEngine
from sglang_repro.traffic.cache.optimal import optimal_hit_rate
from sglang_repro.traffic.layout.synthetic_prompts import as_words
from sglang_repro.workloads import tool_agent, trace
from tests.support.checkpoints import SMOLLM2
from tests.support.logs import agent_log, vendor_log, weka_trace, write_log

DEFAULTS = {"size": None, "fields": None, "since": None, "until": None, "sample": 1, "seed": 0}
DEFAULTS |= {"output_tokens": 4, "timed": False, "speed": 1, "keep_text": False}


@pytest.fixture(scope="module")
def engine():
    with SimulatedEngine(SMOLLM2, "a100", kv_tokens=20_000) as engine:
        yield engine


@pytest.fixture
def load(tmp_path):
    def load(records, **settings):
        return trace.build(DataSource(None), str(write_log(tmp_path / "log", records)), **DEFAULTS | settings)

    return load


def calls_of(workload, engine):
    repeat = run_repeat(workload.tasks, engine, 8, "replay", offsets=workload.offsets)
    assert [outcome.error for outcome in repeat.outcomes] == [None] * len(workload.tasks)
    calls = [call for outcome in repeat.outcomes for call in outcome.calls]
    return sorted(calls, key=lambda call: call.started_at)


def hit_rate(calls):
    return sum(c.reply.usage.cached_tokens for c in calls) / sum(c.reply.usage.prompt_tokens for c in calls)


@pytest.fixture
def sent_to_a_server(engine, monkeypatch):
    def sent(workload):
        requests = []

        def record(request, _=None):
            requests.append(request)
            return finished(Generation("", "stop", Usage()))

        monkeypatch.setattr(engine, "submit_generate", record)
        monkeypatch.setattr(engine, "is_simulated", False)
        run_repeat(workload.tasks, engine, 1, "replay")
        return requests

    return sent


def test_breakpoints_go_only_to_a_server_that_takes_them(load, engine, sent_to_a_server, monkeypatch):
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    system = [{"type": "text", "text": "Rules"} | hour, {"type": "text", "text": "Now"}]
    workload = load(vendor_log(1, system=system, tools=[{"name": "look"} | hour]))
    (plain,) = sent_to_a_server(workload)
    assert plain.messages[0] == {"role": "system", "content": "Rules\nNow"}
    assert (type(plain.messages[0]["content"]), "cache_control" in plain.tools[0]) == (str, False)
    monkeypatch.setattr(engine, "takes_cache_control", True, raising=False)
    (marked,) = sent_to_a_server(workload)
    assert [one.get("cache_control") for one in (*marked.tools, *marked.messages[:2])] == [
        *hour.values()
    ] * 2 + [None]


def test_a_turn_follows_the_reply_before_after_its_think_time_and_a_sub_agent_runs_beside(load, engine):
    calls = calls_of(load([weka_trace()], timed=True, speed=2), engine)
    # The logged replies took 10 s each, and these take next to none.
    assert [call.started_at - calls[0].started_at for call in calls] == pytest.approx(
        [0, 10, 50, 100, 210], abs=0.2
    )
    assert {(call.origin.program, call.origin.hints["tool"]) for call in calls} == {
        ("conversation/0", "tool")
    }
    unhurried, hurried = (calls_of(load([weka_trace()], think=think), engine) for think in (True, None))
    assert [round(one[-1].started_at - one[0].started_at) for one in (unhurried, hurried)] == [420, 0]


@pytest.mark.parametrize("records", [[weka_trace(6)] * 2, agent_log()], ids=["blocks", "text"])
def test_a_scaled_trace_keeps_its_sharing_and_says_so(load, engine, records):
    whole, scaled = load(records), load(records, shrink=4)
    calls, fewer = calls_of(whole, engine), calls_of(scaled, engine)
    assert hit_rate(fewer) == pytest.approx(hit_rate(calls), abs=0.02)
    assert 3 < calls[-1].reply.usage.prompt_tokens / fewer[-1].reply.usage.prompt_tokens < 5
    assert "1/4" in scaled.stand_in


def test_lengths_alone_share_nothing_and_models_do_not_share_a_cache(load, engine):
    calls = calls_of(load([{"input_length": 300, "output_length": 3}] * 2), engine)
    assert [call.reply.usage for call in calls] == [Usage(300, 0, 3)] * 2
    for models, rate in (("aa", 0.45), ("ab", 0)):
        assert (
            hit_rate(calls_of(load([{"prompt": " day" * 10, "model": one} for one in models]), engine))
            == rate
        )


def test_no_two_prompts_of_bare_lengths_start_alike(load, engine, sent_to_a_server):
    workload = load([{"input_length": 8, "output_length": 1}] * 300)
    assert hit_rate(calls_of(workload, engine)) == 0
    assert len({request.prompt.split()[0] for request in sent_to_a_server(workload)}) == 300


def test_azures_trace_has_no_hits(data_dir):
    workload = trace.build(
        DataSource(None), str(data_dir / "azure"), **DEFAULTS | {"size": 600, "shrink": 16}
    )
    with SimulatedEngine(SMOLLM2, "a100", kv_tokens=100_000) as engine:
        assert hit_rate(calls_of(workload, engine)) == 0


@pytest.mark.parametrize("shrink", [512, 2048])
def test_a_scaled_trace_gains_no_hits_by_chance(load, engine, shrink):
    records = [{"hash_ids": [0, n, *range(7, 17)], "output_length": 1} for n in range(200)]
    calls = calls_of(load(records, shrink=shrink), engine)
    assert sum(call.reply.usage.cached_tokens for call in calls) == pytest.approx(199, abs=2)


def test_each_pass_has_its_own_guessed_conversations(load, engine):
    hashes = [[0, 1, 2], [0, 3, 4], [0, 1, 2, 5]]
    tasks = load([{"hash_ids": ids, "output_length": 1} for ids in hashes], shrink=64).tasks
    passes = [task.in_pass(number) for number in range(2) for task in tasks]
    origins = [outcome.calls[0].origin for outcome in run_repeat(passes, engine, 1, "replay").outcomes]
    names = [origin.program for origin in origins]
    assert [names.index(name) for name in names] == [0, 1, 0, 3, 4, 3]
    assert [origin.turn for origin in origins] == [0, 0, 1] * 2


def test_each_synthetic_word_is_one_token():
    ids = tuple(range(4096))
    assert len(Tokenizer(Checkpoint(SMOLLM2)).encode(as_words(ids))) == len(ids)


def test_a_replay_at_the_logs_pace_needs_the_unit_of_its_times(load):
    records = [{"prompt": "Hi", "timestamp": time} for time in (0, 3000)]
    with pytest.raises(ValueError, match="time_unit"):
        load(records, timed=True)
    assert load(records, timed=True, time_unit="ms").offsets == [0, 3]


@pytest.mark.parametrize("workload", ["text", "ids", "select"])
def test_the_prefixes_that_keep_passes_apart_are_no_hits(load, engine, workload):
    @sgl.function
    def pick(s, text):
        s += text + sgl.select("choice", choices=[" day", " night"])

    texts = ["time year way", "time year man", "life child"]
    tasks = {
        "text": load([{"prompt": text} for text in texts]).tasks,
        "ids": load([{"input_length": 9}] * 3).tasks,
        "select": [Task(text, pick, {"text": text}) for text in texts],
    }[workload]
    replies = [call.reply for call in calls_of(Workload("one", tasks), engine)]
    passes = []
    for number in (1, 2, 261):
        for task in tasks:
            environment = Environment(CacheBuster(engine, number), calls=[])
            run_all([task.program.prepare((), task.arguments, environment)], engine.clock, 1, lambda _: None)
            passes += [call.reply for call in environment.calls]
    hits = sum(reply.usage.cached_tokens for reply in replies)
    assert sum(reply.usage.cached_tokens for reply in passes) <= 3 * hits
    assert sum(reply.usage.cached_tokens for reply in passes[1:3]) == sum(
        reply.usage.cached_tokens for reply in replies[1:]
    )
    assert optimal_hit_rate(passes) == optimal_hit_rate(replies)


def test_turns_without_ids_are_one_program_to_the_engine_if_their_blocks_continue(load, engine):
    chains = [[0, 1, 2], [0, 3, 4], [0, 1, 5, 6], [0, 7]]
    records = [
        {"timestamp": 1000 * n, "hash_ids": ids, "input_length": 8 * len(ids) - 1}
        for n, ids in enumerate(chains)
    ]
    origins = [call.origin for call in calls_of(load(records, timed=True, block_size=8), engine)]
    assert [(one.program, one.turn) for one in origins] == [
        ("chat/0", 0),
        ("chat/1", 0),
        ("chat/0", 1),
        ("chat/3", 0),
    ]


def test_tools_go_as_tools_and_a_cap_is_not_forced(load, sent_to_a_server):
    records = [
        record | {"max_tokens": 4096, "user": "ann@example.com"} for record in agent_log(conversations=1)
    ]
    first, second, *_ = sent_to_a_server(load(records))
    assert (list(second.tools), second.messages[3]["role"]) == (records[1]["tools"], "tool")
    assert all(tool["function"]["description"] in second.prompt for tool in second.tools)
    assert (first.origin.hints, first.origin.tenant) == ({"tool": "tool_0"}, "tenant-1")
    assert (first.sampling.max_new_tokens, first.sampling.ignore_eos) == (4096, False)


def test_a_real_system_gets_a_word_for_each_token_of_a_block(load, sent_to_a_server):
    first, *_ = sent_to_a_server(load([weka_trace()]))
    assert len(first.prompt.split()) == 265


def test_a_prompt_that_is_too_long_is_told_of_shrink(load, engine):
    (outcome,) = run_repeat(load([{"input_length": 9000}]).tasks, engine, 1, "replay").outcomes
    assert "workload.shrink=N" in outcome.error


def test_a_count_far_from_the_logs_own_is_a_warning(tmp_path):
    for logged, warnings in ((100, 0), (1000, 1)):
        data, record = DataSource(None), {"prompt": " day" * 100, "usage": {"prompt_tokens": logged}}
        trace.build(data, str(write_log(tmp_path / "log", [record])), **DEFAULTS)
        assert len(data.warnings) == warnings


def test_the_tool_agent_waits_for_tools_and_for_users(engine):
    calls = calls_of(tool_agent.build(DataSource(None, True), "small", 1, 2, 30, None), engine)
    assert [round(b.started_at - a.finished_at) for a, b in pairwise(calls[:4])] == [
        2,
        30,
        2,
    ]


def test_the_airline_agent_has_its_tools_and_says_where_it_was_cut(data_dir):
    whole, cut = (tool_agent.build(DataSource(str(data_dir)), "paper", None, 0, 0, n) for n in (None, 24500))
    turns = [turn for task in whole.tasks for turn in task.arguments["turns"]]
    assert (len(turns), {len(turn.tools) for turn in turns}, whole.stand_in) == (363, {14}, None)
    assert sum(bool(turn.next_tool) for turn in turns) == 144
    assert "cut at 24500" in cut.stand_in
