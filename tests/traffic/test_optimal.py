from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, Generation, SamplingParams, ScoreRequest, Usage
from sglang_repro.traffic.cache.optimal import optimal_hit_rate

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=5).map(tuple)


def call(prompt, output):
    return Generation("", "length", Usage(), tuple(prompt), tuple(output))


@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=5))
def test_the_optimum_is_the_best_of_all_orders_of_a_naive_cache(calls):
    def hits(order):
        cache, total = set(), 0
        for prompt, output in order:
            total += sum(prompt[:end] in cache for end in range(1, len(prompt)))
            cache |= {(prompt + output)[:end] for end in range(1, len(prompt + output))}
        return total

    best = max(map(hits, permutations(calls))) / sum(len(prompt) for prompt, _ in calls)
    assert optimal_hit_rate(call(*pair) for pair in calls) == best


def test_an_output_is_reusable_but_for_its_last_token():
    assert optimal_hit_rate([call([1, 2], [3, 4]), call([1, 2, 3, 4, 5, 6], [7])]) == 3 / 8


def test_unreported_tokens_give_no_figure():
    assert optimal_hit_rate([]) is None
    assert optimal_hit_rate([call([1], [2]), Generation("", "stop", Usage())]) is None


@pytest.fixture(scope="module")
def engines(tiny_model):
    variants = [{}, {"kv_tokens": 30, "step_tokens": 5}, {"cache": "table"}, {"schedule": "random"}]
    engines = [sgl.Engine(tiny_model, **variant) for variant in variants]
    yield engines
    for engine in engines:
        engine.shutdown()


TEXT = st.lists(st.sampled_from(["th", "e", " ", "~"]), min_size=1, max_size=6).map("".join)


@settings(max_examples=60)
@given(st.lists(st.tuples(TEXT, st.lists(TEXT, max_size=3)), min_size=1, max_size=8))
def test_no_run_exceeds_the_optimum(engines, calls):
    for engine in engines:
        engine.flush_cache()
        futures = [
            engine.submit_score(ScoreRequest(text, tuple(options)))
            if options
            else engine.submit_generate(GenerateRequest(text, SamplingParams(3, temperature=0)))
            for text, options in calls
        ]
        replies = [future.result() for future in futures]
        achieved = sum(r.usage.cached_tokens for r in replies) / sum(r.usage.prompt_tokens for r in replies)
        assert achieved <= optimal_hit_rate(replies)
