"""No code of a user's runs on the engine's thread."""

import threading

import pytest

import sglang_repro as sgl
from tests.support.engines import assert_nothing_held

SHORT = {"max_new_tokens": 2, "ignore_eos": True, "temperature": 0}


@pytest.mark.parametrize("lockstep", [False, True])
def test_whatever_a_program_brings_along_runs_elsewhere(tiny_model, monkeypatch, lockstep):
    seen = set()

    def noted(name, method):
        def call(*args, **kwargs):
            seen.add((name, threading.current_thread().name == "engine"))
            return method(*args, **kwargs)

        return call

    class Schema:
        model_json_schema = staticmethod(noted("schema", lambda: {"type": "boolean"}))

    class Word(str):
        def __radd__(self, other):
            raise AssertionError("only its text counts")

    @sgl.function
    def program(s):
        s += "a" + sgl.gen() + sgl.user("b")
        with s.var_scope("scope"), s.assistant():
            s += sgl.gen() + Word("c") + sgl.gen(json_schema=Schema)
            s += sgl.select(choices=[Word(" d"), Word(" e")], choices_method="unconditional")
        forks = s.fork(2)
        forks += sgl.user("f") + sgl.assistant(sgl.gen("last"))
        forks.join()

    methods = ["submit_generate", "submit_score", "submit_hint", "render_chat"]
    with sgl.Engine(tiny_model, lockstep=lockstep) as engine:
        for name in methods:
            monkeypatch.setattr(engine, name, noted(name, getattr(engine, name)))
        for one in (program, program.compile()):
            assert [len(state["last"]) for state in one.run_batch([{}] * 2, backend=engine, **SHORT)] == [
                2,
                2,
            ]
    assert seen == {(name, False) for name in [*methods, "schema"]}


@sgl.function
def two_calls(s, text):
    s += text + sgl.gen() + "|" + sgl.gen("second")


def test_other_programs_go_on_while_some_are_stuck_in_a_callback(tiny_engine, monkeypatch):
    submit, others_ended = tiny_engine.submit_generate, threading.Event()

    def slow(request, on_progress=None):
        if request.prompt.startswith("slow") and request.prompt.endswith("|"):
            assert others_ended.wait(20)
        return submit(request, on_progress)

    @sgl.function
    def program(s):
        forks = s.fork(4)
        for branch, text in zip(forks, ["slow", "slow", "slow", "quick"], strict=True):
            two_calls(branch, text)
        forks[3].sync()
        two_calls.run("another")
        others_ended.set()

    monkeypatch.setattr(tiny_engine, "submit_generate", slow)
    program.run(backend=tiny_engine, **SHORT)
    assert_nothing_held(tiny_engine)


def test_a_users_back_end_does_the_same_work_in_lockstep(tiny_model):
    class Mine(sgl.Engine):
        pass

    @sgl.function
    def program(s, number):
        two_calls(s, f"Question {number % 3}, for {number}:")
        forks = s.fork(3)
        forks += lambda index: f"{index}" + sgl.gen(max_tokens=1 + index) + "," + sgl.gen("x")
        forks.join()

    def work(kind):
        with kind(tiny_model, lockstep=True, kv_tokens=150, step_tokens=32) as engine:
            states = program.run_batch([[n] for n in range(8)], backend=engine, num_threads=4, **SHORT)
            return engine.stats(), [state.get_meta_info("x") for state in states]

    assert work(Mine) == work(Mine) == work(sgl.Engine)


def test_only_a_users_back_end_takes_a_thread_and_without_one_the_engine_lives(tiny_engine, monkeypatch):
    def refuse(thread, start=threading.Thread.start):
        if thread.name == "program":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert two_calls.run("a", backend=tiny_engine, **SHORT).error() is None
    monkeypatch.setattr(tiny_engine, "render_chat", lambda *_, **__: "")
    with pytest.raises(RuntimeError, match="new thread"):
        two_calls.run("a", backend=tiny_engine, **SHORT | {"max_new_tokens": 100})
    monkeypatch.undo()
    assert two_calls.run("a", backend=tiny_engine, **SHORT).error() is None
