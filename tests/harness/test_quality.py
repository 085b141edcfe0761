import math

import pytest
import torch

import sglang_repro as sgl
from sglang_repro.harness.systems.quality import Reference, divergence
from tests.support.checkpoints import SMOLLM2


def test_the_divergence_is_the_whole_one_if_all_is_listed_and_else_below_it():
    torch.manual_seed(0)
    exact, other = (torch.randn(2, 50).double() + 3 * torch.randn(50)).softmax(dim=1)
    whole = float((exact * (exact / other).log()).sum())

    def listed(count):
        tops = (one.topk(count) for one in (exact, other))
        return divergence(
            *(dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)) for top in tops)
        )

    assert listed(50) == pytest.approx(whole)
    assert 0 < listed(3) < listed(20) < whole
    assert math.isfinite(divergence({1: 0.5}, {1: 1.0}))


def test_int8_on_real_weights_stays_close_to_float32():
    with sgl.Engine(SMOLLM2, quantization="int8") as engine:
        quality = Reference(SMOLLM2).compare(engine)
    assert 1e-4 < quality["kl_divergence"] < 0.008
    assert (quality["tokens"], 0.93 < quality["top1_agreement"] < 1) == (1024, True)
