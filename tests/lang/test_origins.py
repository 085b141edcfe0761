"""Pauses, and what a call says of who is making it."""

from concurrent.futures import Future

import pytest

import sglang_repro as sgl
from sglang_repro.lang.interpreter import Environment
from sglang_repro.protocol import Clock, GenerateRequest, Origin, ScoreRequest
from tests.support.backends import ScriptedBackend, generation, scores


class HeldClock(Clock):
    def __init__(self):
        self.pauses = []

    def after(self, seconds):
        self.pauses.append((seconds, Future()))
        return self.pauses[-1][1]


def answer(request):
    return scores([-1], [-2]) if isinstance(request, ScoreRequest) else generation("x")


@pytest.fixture
def backend():
    backend = ScriptedBackend(answer)
    backend.clock, backend.ended = HeldClock(), []
    backend.end_program = lambda program: backend.ended.append((program, len(backend.requests)))
    return backend


def origins(backend):
    return [(r.origin.program, r.origin.turn, r.origin.tenant) for r in backend.requests]


def test_a_pause_holds_back_its_own_branch_alone(backend):
    @sgl.function
    def program(s):
        slow, quick = s.fork(2)
        slow += "slow" + sgl.pause(30) + sgl.gen()
        quick += "quick" + sgl.pause(0) + sgl.gen()
        assert [request.prompt for request in backend.requests] == ["quick"]
        [(seconds, over)] = backend.clock.pauses
        over.set_result(None)
        return seconds

    assert program.run(backend=backend).ret_value == 30
    assert [request.prompt for request in backend.requests] == ["quick", "slow"]


def test_a_failure_cancels_a_pause_and_still_ends_the_program(backend):
    @sgl.function
    def program(s):
        s += sgl.pause(3600) + sgl.gen()
        raise KeyError

    with pytest.raises(KeyError):
        program.run(backend=backend)
    assert backend.clock.pauses[0][1].cancelled()
    assert backend.ended == [("program-0", 0)]


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "1", None, True])
def test_a_bad_pause_is_refused(seconds):
    with pytest.raises(ValueError, match="pause must be"):
        sgl.pause(seconds)


@sgl.function
def agent(s, task):
    s += f"Task: {task}" + sgl.gen("plan")
    s.set_defaults(max_tokens=9, tenant="b", priority=2, hints={"tool": "search"})
    s += sgl.pause(0.001)
    with s.copy() as branch:
        branch += sgl.select("pick", ["a", "b"])
        branch.set_defaults(tenant="the branch's")
    s += sgl.gen(priority=5, hints={"next_use": 3})


@pytest.mark.parametrize("compiled", [False, True])
def test_calls_carry_the_program_turn_tenant_priority_and_hints(backend, compiled):
    backend.clock = Clock()
    (agent.compile() if compiled else agent).run("t", backend=backend, tenant="a")
    assert origins(backend) == [("program-0", 0, "a"), ("program-0", 1, "b"), ("program-0", 2, "b")]
    assert [(r.origin.priority, r.origin.hints) for r in backend.requests] == [
        (0, {}),
        (2, {"tool": "search"}),
        (5, {"next_use": 3}),
    ]
    assert backend.requests[-1].sampling.max_new_tokens == 9
    assert backend.ended == [("program-0", 3)]


def test_a_graph_holds_the_pause():
    assert "pause 0.001 s" in agent.trace().to_dot()


def test_a_batch_is_numbered_in_order_and_a_called_program_is_part_of_its_caller(backend):
    @sgl.function
    def inner(s, text):
        s += text + sgl.gen()

    @sgl.function
    def outer(s, name):
        s.set_defaults(tenant=name)
        s += name + sgl.gen()
        inner.run(name)

    outer.run_batch([["a"], ["b"]], backend=backend)
    assert sorted(origins(backend)) == [(f"program-{n}", t, "ab"[n]) for n in (0, 1) for t in (0, 1)]
    assert sorted(program for program, _ in backend.ended) == ["program-0", "program-1"]


def test_the_harness_names_a_run_and_its_records_have_the_origins(backend):
    @sgl.function
    def replay(s):
        s.send(GenerateRequest((1, 2, 3)))
        s.send(GenerateRequest("a", origin=Origin(tenant="logged")))
        s.send(GenerateRequest("a", origin=Origin("helper", 7)))

    run = replay.prepare((), {}, Environment(backend, {"tenant": "t"}, calls=[], program="task/1"))
    run.execute()
    assert origins(backend) == [("task/1", 0, "t"), ("task/1", 1, "logged"), ("helper", 7, "t")]
    assert [call.origin for call in run.environment.calls] == [r.origin for r in backend.requests]


def test_a_program_that_takes_any_keyword_gets_tenant_itself(backend):
    assert sgl.function(lambda s, **own: own).run(tenant=1, backend=backend).ret_value == {"tenant": 1}


@pytest.mark.parametrize("setting", ["lora_path", "cache_salt"])
def test_an_adapter_or_salt_reaches_every_call_and_nothing_goes_ahead_without_it(backend, setting):
    @sgl.function
    def program(s, text):
        s += "Shared. " + text
        forks = s.fork(2)
        forks += sgl.gen() + sgl.select(choices=["a", "b"], choices_method="unconditional")

    program.run_batch([["x"], ["y"]], backend=backend, **{setting: "mine"})
    assert [getattr(request.origin, setting) for request in backend.requests] == ["mine"] * 12
    assert not backend.hints


def test_a_hint_is_cached_under_its_programs_salt(tiny_engine):
    @sgl.function
    def program(s):
        s += "The quick brown fox"
        s.fork(2)

    program.run(backend=tiny_engine, cache_salt="mine")
    held = tiny_engine.stats()["evictable_tokens"]
    for salt, added in (("mine", 0), (None, held)):
        tiny_engine.generate("The quick brown fox", {"max_new_tokens": 1}, cache_salt=salt)
        assert tiny_engine.stats()["evictable_tokens"] == held + added > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"tenant": 1}, "tenant"), ({"hints": [1]}, "hints"), ({"cache_salt": "a"}, "whole run")],
)
def test_a_bad_setting_is_refused_at_its_line(settings, cause):
    with pytest.raises(ValueError, match=cause):
        sgl.gen(**settings)
