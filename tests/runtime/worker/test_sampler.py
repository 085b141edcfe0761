import random
from collections import Counter

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from sglang_repro.protocol import SamplingParams
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.scheduling.schedule_batch import SamplerInput
from sglang_repro.runtime.worker.sampler import LIKELY_NUCLEUS, Draw, Sampler, delays, sample

LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()


def draw_tokens(logits, count, temperature, top_p=1, top_k=-1):
    sampling = SamplingParams(1, temperature, top_p, top_k)
    inputs = [SamplerInput(0, sampling=sampling, seed=seed) for seed in range(count)]
    return [output.token for output in Sampler(logits.repeat(count, 1), inputs, Kernels()).outputs()]


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "weights"),
    [
        (0, 1, -1, [0, 1, 0, 0]),
        (1e-30, 1, -1, [0, 1, 0, 0]),
        (1, 1, -1, [1, 4, 2, 3]),
        (0.5, 1, -1, [1, 16, 4, 9]),
        (1, 1, 3, [0, 4, 2, 3]),
        (1, 1, 99, [1, 4, 2, 3]),
        (1, 0.6, -1, [0, 4, 0, 3]),
        (1, 0.01, -1, [0, 1, 0, 0]),
        (1, 0.55, 2, [0, 1, 0, 0]),  # Top-p applies to what top-k leaves.
    ],
)
def test_draws_follow_the_distribution(temperature, top_p, top_k, weights):
    draws = 2000 if sum(weights) > 1 else 200  # A single token needs no estimate of its share.
    counts = Counter(draw_tokens(LOGITS, draws, temperature, top_p, top_k))
    for token, weight in enumerate(weights):
        assert counts[token] / draws == pytest.approx(weight / sum(weights), abs=0.035 if weight else 0)


def test_delays_are_exponential_and_independent_across_tokens_positions_and_seeds():
    draws = [Draw(SamplingParams(), seed, position) for seed in (0, 1, -1, 2**70) for position in range(16)]
    drawn = delays(draws, 4096, Kernels())
    assert stats.kstest(drawn.flatten(), "expon").pvalue > 0.01
    assert (drawn.corrcoef() - torch.eye(64)).abs().max() < 4.5 / 4096**0.5
    neighbours = torch.stack([drawn[:, :-1].flatten(), drawn[:, 1:].flatten()])
    assert neighbours.corrcoef()[0, 1].abs() < 3 / drawn.numel() ** 0.5


def test_a_nucleus_may_be_wide():
    logits = -torch.arange(4 * LIKELY_NUCLEUS) / 1e6
    drawn = draw_tokens(logits, 200, 1, 0.5)
    assert LIKELY_NUCLEUS < max(drawn) <= 2 * LIKELY_NUCLEUS


def test_a_block_as_on_a_gpu_and_single_rows_pick_the_winner_among_what_transformers_keeps():
    rng, logits = random.Random(0), torch.randn(200, 601, generator=torch.Generator().manual_seed(0)) * 3
    choices = ([0.01, 0.7, 2], [1, 0.5], [-1, 1, 9, 999])
    rows = [
        Draw(SamplingParams(1, *map(rng.choice, choices), min_p=rng.choice([0, 0.05, 1])), seed, 0)
        for seed in range(200)
    ]
    expected = []
    for row, (sampling, seed, _) in zip(logits[:, None], rows, strict=True):
        row = TemperatureLogitsWarper(float(sampling.temperature))(None, row)
        row = TopKLogitsWarper(sampling.top_k if sampling.top_k > 0 else 601)(None, row)
        row = TopPLogitsWarper(float(sampling.top_p))(None, row)
        weights = MinPLogitsWarper(float(sampling.min_p))(None, row).softmax(1)
        expected.append(int((weights / delays([Draw(sampling, seed, 0)], 601, Kernels())).argmax()))
    assert sample(logits, rows, Kernels()).tolist() == expected
    inputs = [SamplerInput(0, (), *row[:2]) for row in rows]
    assert [output.token for output in Sampler(logits, inputs, Kernels()).outputs()] == expected


def test_log_probabilities_are_among_the_allowed_tokens_of_their_own_row():
    greedy = SamplingParams(temperature=0)
    inputs = [SamplerInput(0, (0, 2)), SamplerInput(0, (), greedy, 0, bytes([0b0101]), alternatives=3)]
    scored, masked = Sampler(LOGITS.repeat(2, 1), inputs, Kernels()).outputs()
    assert (scored.token, [one.logprob for one in scored.logprobs]) == (None, pytest.approx(LOGITS[[0, 2]]))
    (entry,) = masked.logprobs
    assert (masked.token, [one.token for one in entry.alternatives]) == (2, [2, 0])
    assert entry.logprob == pytest.approx(torch.tensor(2 / 3).log())


@pytest.mark.parametrize(
    "extreme", [{"temperature": 1e39}, {"temperature": 1e300, "top_k": 10**30}, {"top_p": 1e-60}]
)
def test_no_setting_lets_a_barred_token_through(extreme):
    inputs = [SamplerInput(0, (), SamplingParams(**extreme), seed, bytes([0b1100])) for seed in range(40)]
    tokens = {output.token for output in Sampler(LOGITS.repeat(40, 1), inputs, Kernels()).outputs()}
    assert tokens == ({3} if "top_p" in extreme else {2, 3})
