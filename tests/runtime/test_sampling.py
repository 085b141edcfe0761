from collections import Counter

import pytest
import torch

from sglang_repro.runtime.sampling import LIKELY_NUCLEUS, draw_token
from sglang_repro.runtime.scheduling.step import Draw

LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()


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
    counts = Counter(draw_token(LOGITS, Draw(temperature, top_p, top_k, seed)) for seed in range(2000))
    for token, weight in enumerate(weights):
        assert counts[token] / 2000 == pytest.approx(weight / sum(weights), abs=0.035 if weight else 0)


def test_a_nucleus_may_be_wide():
    logits = -torch.arange(4 * LIKELY_NUCLEUS) / 1e6
    drawn = [draw_token(logits, Draw(1, 0.5, -1, seed)) for seed in range(200)]
    assert LIKELY_NUCLEUS < max(drawn) <= 2 * LIKELY_NUCLEUS
