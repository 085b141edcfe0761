import time
from functools import partial

import pytest

import sglang_repro as sgl
from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.engine_rules import engine_file
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.lang.interpreter import Environment
from sglang_repro.lang.run import run_all
from sglang_repro.runtime.simulation.cost import Overheads
from sglang_repro.runtime.simulation.engine import SimulatedEngine
from sglang_repro.runtime.simulation.model import RememberingTokenizer
from tests.support.checkpoints import (
    byte_level_tokenizer,
    sentencepiece_tokenizer,
    write_checkpoint,
)

PROMPTS = [f"{'The quick brown fox. ' * 8 if n % 2 else 'Answer: yes or no? ' * 8}{n}" for n in range(10)]
EXACTLY = {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_a_remembered_turn_has_the_tokens_that_it_has_in_the_whole_prompt(tmp_path, make):
    write_checkpoint(tmp_path, make_tokenizer=make)
    whole, cut = (kind(Checkpoint(tmp_path)) for kind in (Tokenizer, RememberingTokenizer))
    mark = whole.separators()[-1]
    for text in ("", "The fox", f"{mark}The fox{mark}{mark} jumps\n{mark}", f"a1\n{mark}The fox{mark}"):
        assert cut.encode(text, False) == whole.encode(text, False)


@pytest.mark.parametrize("settings", [{}, {"kv_tokens": 130}, {"cache_depth": 9}], ids=str)
def test_the_simulator_does_the_engines_work_on_virtual_time(tiny_model, settings):
    settings = {"kv_tokens": 4096, "step_tokens": 64, "lockstep": True} | settings
    with (
        sgl.Engine(tiny_model, **settings) as real,
        SimulatedEngine(tiny_model, "a10g", **settings) as simulated,
    ):
        cached = [
            [out["meta_info"]["cached_tokens"] for out in engine.generate(PROMPTS, EXACTLY)]
            for engine in (real, simulated)
        ]
        assert cached[0] == cached[1]
        assert 0 < max(cached[0]) <= settings.get("cache_depth", 200)
        assert real.stats() == simulated.stats()
        host = Overheads(**engine_file("sglang")["overheads"])  # A tiny model's kernels take next to nothing.
        least, most = (host.step_seconds(s, n, eager, 2) for s, n, eager in [(0, 1, False), (2e-4, 10, True)])
        assert least < simulated.clock.now() / simulated.stats()["forward_passes"] < most
        assert "simulated" in simulated.info().warnings[0]


def test_the_real_engine_follows_the_papers_rules_as_the_simulator_does(tiny_model, monkeypatch):
    monkeypatch.setattr(Overheads, "request_seconds", lambda *_: 0)  # Or short prompts would arrive first.
    settings = {"engine": "sglang_paper", "kv_tokens": 400, "lockstep": True}
    options = sgl.ScoreRequest("la " * 60, (" yes or no", " no or yes", " the quick fox"))
    work = []
    for make in sgl.Engine, partial(SimulatedEngine, hardware="a10g"):
        with make(tiny_model, **settings) as engine:
            usage = engine.submit_score(options).result().usage
            assert engine.stats()["computed_tokens"] < usage.prompt_tokens / 2  # The context, once.
            cached = [out["meta_info"]["cached_tokens"] for out in engine.generate(PROMPTS, EXACTLY)]
            assert max(cached[:3]) < 5 < max(cached)  # Nothing is shared within the first batch.
            work.append((cached, engine.stats()))
    assert work[0] == work[1]


@sgl.function
def agent(s, number, seconds):
    s += f"Agent {number % 4} says: " + "la " * 30
    for _ in range(2):
        s += sgl.gen(max_tokens=3, temperature=0, ignore_eos=True)
        s += sgl.pause(seconds)


def test_pauses_take_virtual_time_and_those_of_branches_overlap(tiny_model):
    @sgl.function
    def forking(s):
        s += sgl.pause(1000)
        branches = s.fork(3)
        for number, branch in enumerate(branches):
            branch += sgl.pause(3600 * (number + 1))
        branches.join()

    with SimulatedEngine(tiny_model, "a10g", kv_tokens=512) as engine:
        assert forking.run(backend=engine).error() is None
        assert engine.clock.now() == pytest.approx(1000 + 3 * 3600, abs=0.01)


@pytest.mark.parametrize("replicas", [1, 3])
def test_arrivals_come_on_time_even_within_a_step_and_repeat_exactly(tiny_model, replicas):
    def replay():
        with SimulatedEngine(tiny_model, "a10g", kv_tokens=300, replicas=replicas, eviction="ttl") as engine:
            runs = [agent.prepare([n, n / 1000], {}, Environment(engine)) for n in range(16)]
            run_all(runs, engine.clock, 16, lambda _: None, due)
            assert not any(run.error for run in runs)
            return [(run.started_at, run.finished_at) for run in runs], engine.stats()

    due = [number * 0.0002 for number in range(16)]
    times, stats = replay()
    assert [start for start, _ in times] == pytest.approx(due)
    assert (times, stats) == replay()
    assert stats["free_tokens"] + stats["evictable_tokens"] == 300 * replicas
    assert replicas == 1 or all(stats[f"calls_on_replica_{number}"] for number in range(replicas))


def test_a_plain_sleep_is_not_dropped_in_silence(tiny_model):
    @sgl.function
    def sleepy(s):
        time.sleep(0)

    with SimulatedEngine(tiny_model, "a10g", kv_tokens=512) as engine:
        with pytest.warns(UserWarning, match="sgl.pause"):
            sleepy.run(backend=engine)
        assert "test_simulation.py" in engine.info().warnings[-1]


def test_a_pause_on_a_real_engine_takes_real_time_in_lockstep_too(tiny_model):
    with sgl.Engine(tiny_model, kv_tokens=512, lockstep=True) as engine:
        started_at = engine.clock.now()
        agent.run_batch([{"number": n, "seconds": 0.05} for n in range(3)], backend=engine)
        assert engine.clock.now() - started_at >= 0.1


def test_the_host_tier_changes_no_answer_and_the_simulator_charges_for_it(tiny_model):
    def serve(engine):
        with engine:
            texts = [engine.generate(prompt, EXACTLY)["output_ids"] for prompt in PROMPTS[:4]]
            return texts, engine.stats(), engine.clock.now()

    small = {"kv_tokens": 90, "host_kv_tokens": 1000}
    for make in (partial(sgl.Engine, tiny_model), partial(SimulatedEngine, tiny_model, "a10g")):
        (texts, stats, seconds), (roomy_texts, roomy, roomy_s) = (
            serve(make(**small)),
            serve(make(kv_tokens=999)),
        )
        assert texts == roomy_texts
        assert stats["computed_tokens"] == roomy["computed_tokens"]
        assert stats["host_cached_tokens"] > 0
    assert seconds > roomy_s


HOOKS = ["priority", "on_reset", "on_arrival", "on_admit", "on_finish", "on_program_end"]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_a_broken_policy_fails_its_run_with_its_own_traceback(tiny_model, caplog, hook, error):
    def my_mistake(*_):
        raise error

    broken = type("Broken", (sgl.SchedulePolicy,), {hook: my_mistake})
    with sgl.Engine(tiny_model, kv_tokens=512, schedule=broken) as engine:
        engine.end_program("earlier")
        with pytest.raises(RuntimeError if error is SystemExit else error):  # Which would end the caller.
            engine.submit_generate(sgl.GenerateRequest("Hi", sgl.SamplingParams(2))).result(timeout=60)
        assert (stats := engine.stats())["free_tokens"] + stats["evictable_tokens"] == 512
    assert "my_mistake" in caplog.text


def test_a_policy_sees_who_calls_and_when_and_takes_parameters(tiny_model):
    heard = []

    class Listening(sgl.EvictionPolicy):
        def __init__(self, name):
            self.name = name

        def priority(self, node):
            return node.last_use.time

        def on_finish(self, sequence):
            origin = sequence.node.last_use.origin
            heard.append((self.name, origin.turn, origin.tenant, dict(origin.hints), round(self.now())))

        def on_program_end(self, program):
            heard.append(round(self.now()))

    options = {"kv_tokens": 512, "eviction": Listening, "eviction_params": {"name": "mine"}}
    with SimulatedEngine(tiny_model, "a10g", **options) as engine:
        agent.run(number=0, seconds=7, backend=engine, tenant="acme", hints={"tool": "ls"})
        engine.stats()
    assert heard == [("mine", 0, "acme", {"tool": "ls"}, 0), ("mine", 1, "acme", {"tool": "ls"}, 7), 14]
    with pytest.raises(ValueError, match=r"eviction_params.*nam"):
        SimulatedEngine(tiny_model, "a10g", **options | {"eviction_params": {"nam": 1}})
