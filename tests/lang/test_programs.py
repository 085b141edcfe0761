import subprocess
import sys
import threading

import pytest

import sglang_repro as sgl
from tests.support.backends import ScriptedBackend, generation, scores
from tests.support.engines import assert_nothing_held, greedy


@sgl.function
def complete(s, text):
    s += text + sgl.gen("rest", max_tokens=4, ignore_eos=True)


def test_gen_and_select_on_real_weights(smollm2):
    @sgl.function
    def facts(s, country):
        s += f"The capital of {country} is" + sgl.select("city", choices=[" Rome", " Paris", " Tokyo"])
        s += ". Counting: 1, 2," + sgl.gen("count", max_tokens=20, stop=", 5")

    france, japan = facts.run_batch([{"country": "France"}, ["Japan"]], backend=smollm2, temperature=0)
    assert france.text() == "The capital of France is Paris. Counting: 1, 2, 3, 4"
    assert japan["city"] == " Tokyo"
    assert japan.get_meta_info("count")["cached_tokens"] == 5


def test_a_program_gives_what_generate_gives(tiny_engine):
    state = complete.run("The fox", backend=tiny_engine, temperature=0)
    assert state["rest"] == tiny_engine.generate("The fox", greedy(4))["text"]


def test_gen_with_choices_selects_by_the_mean():
    @sgl.function
    def choose(s):
        s += "x" + sgl.gen("choice", choices=["short", "long"])

    backend = ScriptedBackend(lambda _: scores([-1], [-4, 0, 0, 0, 0]))
    assert choose.run(backend=backend)["choice"] == "long"


def test_appending_does_not_wait_and_reading_does():
    backend = ScriptedBackend()

    @sgl.function
    def two_calls(s):
        s += "a" + sgl.gen("first") + "b" + sgl.gen("second")
        assert [request.prompt for request in backend.requests] == ["a"]
        backend.pending.get_nowait().set_result(generation("1"))
        assert s["first"] == "1"
        threading.Timer(0.02, backend.pending.get_nowait().set_result, [generation("2")]).start()
        assert s["second"] == "2"

    assert two_calls.run(backend=backend).text() == "a1b2"


def test_a_calls_settings_beat_the_runs_and_a_programs_parameter_beats_both():
    @sgl.function
    def program(s, stop):
        s += stop + sgl.gen(max_tokens=5) + sgl.gen()

    backend = ScriptedBackend(lambda _: generation(""))
    program.run(stop="Bus stop", max_tokens=1, backend=backend)
    assert [(r.prompt, r.sampling.max_new_tokens, r.sampling.stop) for r in backend.requests] == [
        ("Bus stop", 5, ()),
        ("Bus stop", 1, ()),
    ]


def test_one_bad_program_fails_alone(tiny_engine):
    good, bad = complete.run_batch([["The fox"], ["~" * 5000]], backend=tiny_engine)
    assert good.error() is None
    assert isinstance(bad.error(), ValueError)
    with pytest.raises(ValueError, match="context"):
        bad["rest"]
    with pytest.raises(ValueError, match="context"):
        complete.run("~" * 5000, backend=tiny_engine)


def test_an_error_in_the_programs_own_code_cancels_its_call(tiny_engine):
    @sgl.function
    def broken(s):
        s += "The fox" + sgl.gen(max_tokens=4000, ignore_eos=True)
        raise LookupError("mine")

    with pytest.raises(LookupError, match="mine"):
        broken.run(backend=tiny_engine)
    assert_nothing_held(tiny_engine)


def test_a_program_that_exits_ends_the_batch_and_does_not_hang_it():
    with pytest.raises(SystemExit):
        sgl.function(lambda s: sys.exit(3)).run_batch([[], []], backend=ScriptedBackend())


def test_many_statements_keep_the_stack_flat():
    count = sys.getrecursionlimit()

    @sgl.function
    def long(s):
        for _ in range(count):
            s += sgl.gen("x")

    assert long.run(backend=ScriptedBackend(lambda _: generation("."))).text() == "." * count


def test_a_batch_keeps_its_order_on_few_threads():
    threads = set()
    backend = ScriptedBackend(
        lambda request: threads.add(threading.get_ident()) or generation(request.prompt)
    )
    states = complete.run_batch([[str(n)] for n in range(500)], backend=backend, num_threads=3)
    assert [state["rest"] for state in states] == [str(n) for n in range(500)]
    assert len(threads) <= 3
    assert complete.run_batch([], backend=backend) == []


def test_the_default_backend():
    with pytest.raises(ValueError, match="no back end"):
        complete.run("a")
    sgl.set_default_backend(ScriptedBackend(lambda _: generation("b")))
    try:
        assert complete.run("a").text() == "ab"
    finally:
        sgl.set_default_backend(None)


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda _: sgl.gen("x", max_tokens=-1), ValueError, "at least 0"),
        (lambda _: sgl.gen("x", beams=2), ValueError, "beams"),
        (lambda _: sgl.select("x", choices=[]), ValueError, "choices"),
        (lambda _: sgl.select("x", choices=["a", ""]), ValueError, "non-empty"),
        (lambda _: sgl.select("x", choices="abc"), ValueError, "list of strings"),
        (lambda _: sgl.gen("x") + 3, TypeError, "not int"),
        (lambda backend: complete.run(txet="a", backend=backend), TypeError, "text"),
        (lambda backend: complete.run("a", backend=backend)["other"], KeyError, "rest"),
        (lambda backend: complete.run_batch(["a"], backend=backend), ValueError, "dict or a list"),
        (
            lambda backend: complete.run_batch([["a"]], backend=backend, num_threads=0),
            ValueError,
            "num_threads",
        ),
    ],
)
def test_mistakes_are_named(mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake(ScriptedBackend(lambda _: generation("")))


def test_the_language_and_the_commands_import_without_torch():
    code = "import sys, sglang_repro, sglang_repro.run; sglang_repro.gen(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
