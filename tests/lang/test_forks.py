import gc
import threading
import tracemalloc

import pytest

import sglang_repro as sgl
from sglang_repro.lang.state import ProgramState
from tests.support.backends import ScriptedBackend, generation
from tests.support.engines import assert_nothing_held, greedy

PREFIX = "The quick brown fox jumps over the lazy dog. " * 4


def echo():
    return ScriptedBackend(lambda request: generation(f"({request.prompt})"))


@sgl.function
def fan_out(s, prefix=PREFIX, mode="gather_variable"):
    s += prefix
    forks = s.fork(4)
    forks += lambda index: f"{index}:" + sgl.gen("part", 3, ignore_eos=True, temperature=0)
    forks.join(mode)


def test_a_join_gathers_and_the_hint_is_charged_to_one_branch(tiny_engine):
    state = fan_out.run(backend=tiny_engine)
    computed, metas = tiny_engine.stats()["computed_tokens"], state.get_meta_info("part")
    assert sum(meta["prompt_tokens"] - meta["cached_tokens"] + 2 for meta in metas) == computed
    assert sorted(meta["cached_tokens"] > 0 for meta in metas) == [False, True, True, True]
    assert state["part"] == [tiny_engine.generate(f"{PREFIX}{n}:", greedy(3))["text"] for n in range(4)]
    assert state.text() == PREFIX


def test_continuing_from_joined_text_reuses_the_first_branch_and_recomputes_the_rest(smollm2):
    @sgl.function
    def lists(s):
        s += "Some lists.\n"
        forks = s.fork(2)
        forks += ["Days: Monday,", "Months: January,"]
        forks += sgl.gen("items", 4) + "\n"
        forks.join("concate_and_append")
        s += "Colours:" + sgl.gen("last", 4)

    state = lists.run(backend=smollm2, temperature=0)
    first = f"Some lists.\nDays: Monday,{state['items'][0]}"
    prompt = f"{first}\nMonths: January,{state['items'][1]}\nColours:"
    assert state.text() == prompt + state["last"]
    assert state.get_meta_info("last")["cached_tokens"] == len(smollm2.tokenizer.encode(first)) - 1
    smollm2.flush_cache()
    assert state["last"] == smollm2.generate(prompt, greedy(4))["text"]


def test_nested_forks_see_their_parents_variables():
    @sgl.function
    def tree(s):
        s += "r" + sgl.gen("root")
        outer = s.fork(2)
        for number, branch in enumerate(outer):
            inner = branch.fork(2)
            inner[0] += f"{number}a" + sgl.gen("leaf")
            inner[1] += inner[1]["root"] + sgl.gen("leaf")
            inner.join()
        outer.join()

    state = tree.run(backend=echo())
    assert state["leaf"] == [["(r(r)0a)", "(r(r)(r))"], ["(r(r)1a)", "(r(r)(r))"]]
    assert state["root"] == "(r)"


def test_branches_run_side_by_side_after_the_hint():
    backend = ScriptedBackend()

    @sgl.function
    def program(s):
        s += "a"
        forks = s.fork(3)
        forks += sgl.gen("x")
        assert (backend.hints, len(backend.requests)) == (["a"], 3)
        for text in "123":
            backend.pending.get_nowait().set_result(generation(text))
        forks.join()

    assert program.run(backend=backend)["x"] == ["1", "2", "3"]


def test_the_frontends_ablations_change_the_work_and_not_the_answers(tiny_model):
    def work(**frontend):
        with sgl.Engine(tiny_model, lockstep=True) as engine:
            (state,) = fan_out.run_batch([{}], backend=engine, frontend=frontend)
            return state["part"], engine.stats()["forward_passes"]

    parts, passes = zip(work(), work(hint=False), work(parallel=False), strict=True)
    assert parts[0] == parts[1] == parts[2]
    assert passes == (1 + 3, 3, 1 + 4 * 3)


@pytest.mark.parametrize("joins", [True, False])
def test_a_branchs_error_reaches_the_caller_and_cancels_the_others(joins):
    backend, calls = ScriptedBackend(), []

    @sgl.function
    def program(s):
        forks = s.fork(2)
        forks += "a" + sgl.gen("x")
        calls.extend([backend.pending.get_nowait(), backend.pending.get_nowait()])
        calls[1].set_exception(OSError("the second"))
        if joins:
            forks.join()

    with pytest.raises(OSError, match="the second"):
        program.run(backend=backend)
    assert calls[0].cancelled()


def test_a_program_may_catch_a_branchs_error_and_go_on(tiny_engine):
    @sgl.function
    def careful(s):
        s += "The fox"
        forks = s.fork(2)
        forks += ["~" * 5000, ""]
        forks += sgl.gen("x", 1)
        with pytest.raises(ValueError, match="context"):
            forks.join()
        s += sgl.gen("after", 1)

    assert careful.run(backend=tiny_engine).error() is None
    assert_nothing_held(tiny_engine)


def test_an_error_before_a_fork_fails_its_branches(tiny_engine):
    with pytest.raises(ValueError, match="context"):
        fan_out.run("~" * 5000, backend=tiny_engine)


def test_programs_call_programs_inline_or_on_a_state_of_their_own():
    @sgl.function
    def inner(s, word, end="!"):
        s += word + end + sgl.gen("x")
        return len(s["x"])

    @sgl.function
    def outer(s):
        apart = inner.bind(end="?")(word="a")
        s += apart["x"]
        return apart.ret_value, inner(s, "b")

    backend = echo()
    state = outer.run(backend=backend, temperature=0.5)
    assert (state.text(), state.ret_value) == ("(a?)b!((a?)b!)", (4, 8))
    assert [request.sampling.temperature for request in backend.requests] == [0.5, 0.5]


def test_scopes_copies_and_set_variables():
    @sgl.function
    def program(s):
        s += "a"
        with s.var_scope("both"):
            s += "b" + sgl.gen()
        with s.copy() as aside:
            aside += sgl.gen("x")
        s["mine"] = 7

    state = program.run(backend=echo())
    assert (state["both"], state["x"], state.get_var("mine")) == ("b(ab)", ["(ab(ab))"], 7)
    assert state.text() == "ab(ab)"


@pytest.mark.slow
def test_5000_programs_of_4_forks_take_bounded_threads_and_memory(tiny_engine):
    threads_before, most_threads = threading.active_count(), 0

    @sgl.function
    def program(s, number):
        nonlocal most_threads
        s += f"{number}"
        forks = s.fork(4)
        forks += lambda index: f"{index}" + sgl.gen("x", 1, temperature=0)
        most_threads = max(most_threads, threading.active_count())
        forks.join()

    states = program.run_batch([[number] for number in range(5000)], backend=tiny_engine)
    assert all(len(state["x"]) == 4 for state in states)
    assert most_threads <= threads_before + 64
    gc.collect()
    alive = sum(type(thing) is ProgramState for thing in gc.get_objects())
    assert alive < 5000 + 100, "finished branches are kept"
    assert_nothing_held(tiny_engine)

    tracemalloc.start()
    kept = program.run_batch([[number] for number in range(200)], backend=tiny_engine)
    tiny_engine.flush_cache()
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size / len(kept) < 16_000
