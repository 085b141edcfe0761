import pytest

import sglang_repro as sgl
from tests.support.backends import ScriptedBackend, scores


@sgl.function
def choose(s, context, choices, rule="mean"):
    s += context + sgl.select("choice", choices, choices_method=rule)


@pytest.mark.parametrize(("rule", "winner"), [("mean", "long"), ("sum", "short"), ("greedy", "short")])
def test_the_rules_part_on_a_long_choice_with_an_unlikely_start(rule, winner):
    backend = ScriptedBackend(lambda _: scores([-1], [-4, 0, 0, 0, 0]))
    assert choose.run("x", ["short", "long"], rule, backend=backend)["choice"] == winner


def test_the_unconditional_rule_discounts_a_choice_that_is_likely_anywhere():
    backend = ScriptedBackend(lambda r: scores([-1], [-2]) if r.context == "x" else scores([-1], [-9]))
    state = choose.run("x", ["common", "rare"], sgl.unconditional_likelihood_normalized, backend=backend)
    assert state["choice"] == "rare"
    assert state.get_meta_info("choice")["normalized_unconditional_prompt_logprobs"] == [-1, -9]


@pytest.mark.parametrize(
    ("context", "winner"), [("A decade has ", "10"), ("Counting down: 5, 4, 3, 2, ", "1")]
)
def test_a_choice_may_be_the_start_of_another(smollm2, context, winner):
    assert choose.run(context, ["1", "10"], backend=smollm2)["choice"] == winner


@pytest.mark.parametrize(("context", "choice"), [("I live in", " Paris"), ("I live in ", "Paris")])
def test_only_a_choices_own_tokens_are_scored(smollm2, smollm2_transformers, context, choice):
    (entries,) = choose.run(context, [choice], backend=smollm2).get_meta_info("choice")[
        "input_token_logprobs"
    ]
    ids = smollm2_transformers.tokenizer.encode("I live in Paris")
    assert [token for _, token, _ in entries] == ids[-1:]
    assert entries[0][0] == pytest.approx(
        smollm2_transformers.logprobs(ids[:-1], 1)[0, ids[-1]].item(), abs=1e-3
    )
