"""Drafting saves forward passes, and changes nothing else."""

import random

import pytest

import sglang_repro as sgl
from sglang_repro.runtime.features.drafting import NgramGuesser
from tests.support.checkpoints import SMOLLM2
from tests.support.engines import assert_nothing_held, assert_same_results, greedy

VERSE = "The keeper climbed the stairs, lit the lamp, and wrote the weather in his book.\n"
PERSON = '{"name": "Ada Byron King", "city": "London", "born": 1815}\n'
PATTERN = r'\{"name": "[A-Za-z ]{1,20}", "city": "(Paris|London)", "born": 19[0-9]{2}\}'


@pytest.fixture(scope="module")
def drafting():
    with sgl.Engine(SMOLLM2, draft="lookup", dtype="float32") as engine:
        yield engine


def passes_of(engine, *call, **options):
    before = engine.stats()["forward_passes"]
    return engine.generate(*call, **options), engine.stats()["forward_passes"] - before


@pytest.mark.parametrize(
    ("prompt", "sampling"),
    [
        (VERSE * 3, greedy(17)),
        (VERSE * 3, greedy(40, stop="the weather")),
        (VERSE * 3, greedy(20, temperature=0.8, top_p=0.9, seed=3)),
        (PERSON * 3, {"temperature": 0, "max_new_tokens": 40, "regex": PATTERN}),
        (PERSON * 3, {"temperature": 0.7, "seed": 1, "max_new_tokens": 40, "regex": PATTERN}),
    ],
)
def test_the_same_output_in_fewer_passes(drafting, smollm2, prompt, sampling):
    drafting.flush_cache()
    (actual, fewer), (expected, passes) = (passes_of(one, prompt, sampling) for one in (drafting, smollm2))
    assert (actual["text"], actual["output_ids"]) == (expected["text"], expected["output_ids"])
    assert fewer < passes
    assert_nothing_held(drafting)


def test_the_tree_remembers_an_answer_that_repeats_nothing(drafting):
    (first, slow), (again, quick) = (passes_of(drafting, "Once upon a time", greedy(16)) for _ in range(2))
    assert (first["text"], slow > 12, quick < 6) == (again["text"], True, True)


@pytest.mark.parametrize(
    "settings", [{}, {"jump_tokens": "retokenize"}, {"jump_forward": False}, {"cache": "table"}]
)
def test_any_guesses_in_a_tight_pool_leave_outputs_and_cache_right(tiny_model, monkeypatch, settings):
    """The guesses are the true continuation, spoilt at a random place."""
    rng = random.Random(0)
    prompts = [f"{number} is where this starts" for number in range(12)]
    kinds = [greedy(30), greedy(25, temperature=1.5, seed=7, top_k=9), greedy(30, stop="e")]
    kinds.append(
        {"temperature": 1, "seed": 2, "max_new_tokens": 30, "regex": r"([a-z]{1,3} and then ){3}[0-9]"}
    )
    samplings = kinds * 3
    with sgl.Engine(tiny_model, **settings) as plain:
        expected = plain.generate(prompts, samplings)
        with_logprobs = plain.generate(prompts[:4], kinds, return_logprob=True)
        truth = {
            tuple(plain.tokenizer.encode(prompt)): one["output_ids"]
            for prompt, one in zip(prompts, expected, strict=True)
        }

    def guess(guesser, most):
        tokens, start = guesser._sequence.tokens, guesser._sequence.prompt_length
        right = truth[tuple(tokens[:start])][len(tokens) - start :][: max(most, 0)]
        return [token if rng.random() < 0.8 else 5 for token in right]

    monkeypatch.setattr(NgramGuesser, "guess", guess)
    with sgl.Engine(tiny_model, draft="lookup", kv_tokens=110, **settings) as engine:
        for _ in range(2):  # The second time reads what the first one cached.
            actual = engine.generate(prompts, samplings)
            assert [one["output_ids"] for one in actual] == [one["output_ids"] for one in expected]
        assert_same_results(engine.generate(prompts[:4], kinds, return_logprob=True), with_logprobs)
        *_, last = engine.generate(prompts[0], kinds[0], stream=True)
        assert last["text"] == expected[0]["text"]
        stats = engine.stats()
        assert 50 < stats["accepted_tokens"] < stats["drafted_tokens"]
        assert_nothing_held(engine)


def test_it_backs_off_from_failing_guesses_and_from_a_full_batch(tiny_model):
    with sgl.Engine(tiny_model, draft="lookup", lockstep=True) as engine:
        engine.generate([f"{number} a a a a" for number in range(8)], greedy(20))
        assert engine.stats()["drafted_tokens"] == 0
        # Every token has been seen, so there is always something to guess; but the samples are noise.
        engine.generate(input_ids=list(range(3, 250)), sampling_params=greedy(200, temperature=1e9, seed=0))
        assert 0 < engine.stats()["drafted_tokens"] < 30
