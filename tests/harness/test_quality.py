import math
from types import SimpleNamespace

import pytest
import torch

import sglang_repro as sgl
from sglang_repro.harness.systems.quality import Reference, divergence
from sglang_repro.protocol import TokenLogprob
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


@pytest.fixture(scope="module")
def reference():
    return Reference(SMOLLM2)


@pytest.mark.parametrize(("quantization", "most", "agreeing"), [("int8", 0.008, 0.93), ("int4", 0.07, 0.8)])
def test_quantised_real_weights_stay_close_to_float32(reference, quantization, most, agreeing):
    with sgl.Engine(SMOLLM2, quantization=quantization) as engine:
        quality = reference.compare(engine)
    assert 1e-4 < quality["kl_divergence"] < most
    assert (quality["tokens"], agreeing < quality["top1_agreement"] < 1) == (1024, True)


def test_a_system_that_computes_nonsense_fails_and_is_told_why(reference):
    class Broken:
        clock = SimpleNamespace(wait=lambda call: None)

        def submit_generate(self, request):
            entry = TokenLogprob(0, math.nan, alternatives=(TokenLogprob(0, math.nan),))
            return SimpleNamespace(
                result=lambda: SimpleNamespace(prompt_logprobs=[entry] * len(request.prompt))
            )

    with pytest.raises(sgl.BackendError, match="log-probabilities are NaN"):
        reference.compare(Broken())
