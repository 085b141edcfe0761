import random
from collections import Counter

import pytest
import torch
from transformers import (
    MinNewTokensLengthLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

import sglang_repro as sgl
from sglang_repro.protocol import SamplingParams
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.scheduling.schedule_batch import SamplerInput
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.scheduling.token_counts import TokenCounts
from sglang_repro.runtime.worker import placement
from sglang_repro.runtime.worker.penalties import apply_penalties
from sglang_repro.runtime.worker.sampler import Sampler
from tests.support.checkpoints import load_transformers
from tests.support.engines import assert_nothing_held, assert_same_results, greedy


def processed(logits, sampling, prompt, output, ends):
    """Transformers' processors. It has no frequency or presence penalty: those are as OpenAI defines them."""
    ids, logits = torch.tensor([prompt + output]), logits[None]
    if sampling.logit_bias:
        logits = SequenceBiasLogitsProcessor({(t,): float(by) for t, by in sampling.logit_bias})(ids, logits)
    logits = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(ids, logits)
    for token, count in Counter(output).items():
        logits[0, token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    return MinNewTokensLengthLogitsProcessor(len(prompt), sampling.min_new_tokens, ends)(ids, logits)[0]


def test_each_row_of_a_mixed_batch_equals_transformers():
    rng, logits = random.Random(0), torch.randn(60, 12, generator=torch.Generator().manual_seed(0))
    choices = {
        "frequency_penalty": [0, 0.7, -2],
        "presence_penalty": [0, 1.5],
        "repetition_penalty": [1, 1.3, 0.5],
        "min_new_tokens": [0, 3],
        "logit_bias": [(), ((1, 2.5), (7, -100))],
    }
    inputs, expected = [], []
    for row in logits:
        sampling = SamplingParams(**{name: rng.choice(values) for name, values in choices.items()})
        prompt, output = rng.choices(range(11), k=4), rng.choices(range(12), k=rng.randint(0, 6))
        sequence = TokenSequence([-5, *prompt], sampling)  # A picture's key is no token.
        sequence.tokens += output
        sequence.sampler_state.end_tokens = [2, 9]
        inputs.append(sequence.sampler_state.input_for(sequence.tokens, len(sequence.tokens) - 1, None))
        expected.append(processed(row, sampling, prompt, output, [2, 9]))
    apply_penalties(logits, inputs)
    torch.testing.assert_close(logits, torch.stack(expected))


def picked(sampling, **given):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log() + 1
    return Sampler(logits, [SamplerInput(0, (), sampling, **given)], Kernels()).outputs()[0]


def test_the_ban_gives_way_only_to_a_constraint_that_allows_nothing_else():
    assert picked(SamplingParams(temperature=0), allowed=bytes([0b0110]), banned=[1]).token == 2
    assert picked(SamplingParams(temperature=0), allowed=bytes([0b0010]), banned=[1]).token == 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_bias_or_penalty_lets_a_barred_token_through(temperature):
    sampling = SamplingParams(temperature=temperature, repetition_penalty=1e-300, logit_bias=((0, 100),))
    assert picked(sampling, allowed=bytes([0b1100]), token_counts=TokenCounts(3).plus([0, 1, 3])).token == 3


def test_a_step_reads_no_more_tokens_of_a_long_context_than_of_a_short_one(monkeypatch):
    read, extend = [], TokenCounts.extend
    monkeypatch.setattr(
        TokenCounts, "extend", lambda self, tokens: read.append(len(tokens)) or extend(self, tokens)
    )
    sequence = TokenSequence(list(range(8000)), SamplingParams(repetition_penalty=1.1, presence_penalty=1))
    for position in range(7999, 8009):
        sequence.sampler_state.input_for(sequence.tokens, position, None)
        sequence.tokens.append(5)
    assert sum(read) == 8000 + 9 * 2


def test_log_probabilities_are_the_models_own():
    output = picked(SamplingParams(temperature=0, logit_bias=((0, 9),)), alternatives=0)
    assert (output.token, output.logprobs[0].logprob) == (0, pytest.approx(torch.tensor(0.1).log()))


PROMPTS = [f"the dog, the dog, the dog, the dog, and {n} times the" for n in range(6)]
SETTINGS = [
    greedy(40, repetition_penalty=1.2),
    greedy(40, frequency_penalty=0.3, presence_penalty=0.2, logit_bias={50: 3, 60: 3}),
    greedy(40, frequency_penalty=0.05, logit_bias={50: 9}),  # Repeats itself, so that guesses hold.
    greedy(40, temperature=1, seed=1, min_p=0.3, presence_penalty=-2),
    greedy(40, min_new_tokens=7, stop_token_ids=[50], logit_bias={50: 100}, ignore_eos=False),
    greedy(40, regex="([a-z]{3}, and then )+", temperature=1, seed=2, frequency_penalty=2),
]


@pytest.fixture(scope="module")
def plain(tiny_model):
    with sgl.Engine(tiny_model) as engine:
        return engine.tokenizer, engine.generate(PROMPTS, SETTINGS, return_logprob=True)


def test_the_engine_picks_what_transformers_picks(plain, tiny_model):
    (tokenizer, results), (model, _) = plain, load_transformers(tiny_model)
    for prompt, settings, result in zip(PROMPTS[:3], SETTINGS, results, strict=False):
        ids, output = tokenizer.encode(prompt), result["output_ids"]
        with torch.no_grad():
            rows = model(torch.tensor([ids + output])).logits[0, len(ids) - 1 :]
        for count, token in enumerate(output):
            scores = processed(rows[count], SamplingParams.from_dict(settings), ids, output[:count], [2])
            assert scores[token] > scores.max() - 1e-3
    assert results[4]["output_ids"].index(50) == 7 == len(results[4]["output_ids"]) - 1


@pytest.mark.parametrize("way", ["overlap", "drafting", "preemption"])
def test_no_way_of_running_changes_a_pick(way, plain, tiny_model, monkeypatch):
    if way == "overlap":
        monkeypatch.setattr(placement, "ON_GPU", ("cpu", "reference"))
    settings = {"overlap": {}, "drafting": {"draft": "lookup"}, "preemption": {"kv_tokens": 130}}[way]
    with sgl.Engine(tiny_model, **settings) as engine:
        if way == "drafting":  # A batch would leave no rows for guesses.
            results = [
                engine.generate(*one, return_logprob=True) for one in zip(PROMPTS, SETTINGS, strict=True)
            ]
        else:
            results = engine.generate(PROMPTS, SETTINGS, return_logprob=True)
        assert_same_results(results, plain[1])
        proof = {"overlap": "jumped_tokens", "drafting": "accepted_tokens", "preemption": "preemptions"}[way]
        assert engine.stats()[proof] > 0
        assert_nothing_held(engine)
