import pytest

import sglang_repro as sgl
from tests.support.backends import ScriptedBackend, generation

SAMPLE = {"max_new_tokens": 6, "ignore_eos": True}


def seed_teller():
    return ScriptedBackend(lambda request: generation(f"{request.sampling.seed} "))


@sgl.function
def tree(s, own=None):
    s += "The fox"
    outer = s.fork(2)
    for branch in outer:
        inner = branch.fork(2)
        inner += sgl.gen("first", seed=own, temperature=0) + sgl.gen("second", seed=own)
        inner.join()
    outer.join()
    return [leaf for leaves in s["second"] for leaf in leaves]


@pytest.mark.parametrize(
    "seeded", [lambda seed: {"seed": seed}, lambda seed: {"own": seed}], ids=["run", "gen"]
)
def test_forks_differ_from_each_other_and_repeat_from_run_to_run(tiny_engine, seeded):
    first, again, other = (tree.run(backend=tiny_engine, **SAMPLE, **seeded(n)).ret_value for n in (0, 0, 1))
    assert first == again
    assert len({*first, *other}) == 8


def test_a_batch_a_graph_and_serial_branches_give_the_same_samples(tiny_engine):
    settings = {"backend": tiny_engine, "seed": 3, **SAMPLE}
    states = [
        *tree.run_batch([{}] * 6, num_threads=4, **settings),
        tree.compile().run(**settings),
        tree.run(frontend={"parallel": False}, **settings),
    ]
    assert [state.ret_value for state in states] == [tree.run(**settings).ret_value] * 8


def test_without_forks_each_call_samples_as_generate_does(tiny_engine):
    @sgl.function
    def twice(s):
        s += "The fox" + sgl.gen("a") + sgl.gen("b")

    state, sampling = twice.run(backend=tiny_engine, seed=5, **SAMPLE), SAMPLE | {"seed": 5}
    assert state["a"] == tiny_engine.generate("The fox", sampling)["text"] != state["b"]
    assert state["b"] == tiny_engine.generate("The fox" + state["a"], sampling)["text"]


def test_seeds_that_differ_are_kept_and_a_second_try_gets_another():
    @sgl.function
    def program(s):
        forks = s.fork(3)
        forks += lambda index: sgl.gen("own", seed=index)
        forks.join()
        for _ in range(3):
            with s.copy() as attempt:
                attempt += sgl.gen()

    assert program.run(backend=(backend := seed_teller()), seed=9)["own"] == ["0 ", "1 ", "2 "]
    assert len({request.sampling.seed for request in backend.requests}) == 6
    assert tree.run(backend=seed_teller()).ret_value == ["None "] * 4
