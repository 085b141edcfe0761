"""What a GPU does differently, run on the CPU: sampling in blocks, planning ahead, sizing the pool."""

import random
from dataclasses import replace

import pytest
import torch

import sglang_repro as sgl
from sglang_repro.runtime import placement
from sglang_repro.runtime.device_sampling import DeviceReadings
from sglang_repro.runtime.kernels.reference import ReferenceKernels
from sglang_repro.runtime.lookahead import LookaheadCore
from sglang_repro.runtime.models.opened import OpenedModel
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.sampling import read_logits
from sglang_repro.runtime.scheduling.step import Draw, Readout
from tests.support.engines import assert_nothing_held, assert_same_results, greedy


def test_sampling_in_blocks_gives_what_sampling_by_rows_gives():
    rng, logits = random.Random(0), torch.randn(200, 301, generator=torch.Generator().manual_seed(0)) * 3
    readouts = [
        Readout(
            0,
            tuple(rng.sample(range(301), rng.choice([0, 2]))) if not mask else (),
            Draw(rng.choice([0, 0.7, 2]), rng.choice([1, 0.5]), rng.choice([-1, 1, 9]), seed, mask),
            rng.choice([None, 0, 3]),
        )
        for seed in range(200)
        for mask in [rng.choice([None, rng.randbytes(38)])]
    ]
    actual = DeviceReadings(logits.clone(), readouts, ReferenceKernels()).wait()
    for ours, expected in zip(actual, read_logits(logits, readouts), strict=True):
        assert ours.drawn == expected.drawn
        entries = [[e for one in r.logprobs for e in (one, *one.alternatives)] for r in (ours, expected)]
        assert [e.token for e in entries[0]] == [e.token for e in entries[1]]
        assert [e.logprob for e in entries[0]] == pytest.approx([e.logprob for e in entries[1]], abs=1e-5)


@pytest.mark.parametrize("kv_tokens", [4096, 120])
def test_planning_ahead_changes_no_result_and_caches_no_blank(tiny_model, kv_tokens, monkeypatch):
    prompts = [f"The quick brown fox {n} jumps" for n in range(8)]
    with sgl.Engine(tiny_model, kv_tokens=kv_tokens, device="cpu") as engine:
        first = engine.generate(prompts[0], greedy(30))
        # One stops in mid-flight, one samples, and one is constrained.
        settings = [greedy(30, stop=first["text"][12:14]), greedy(30, temperature=1, seed=1)]
        settings += [greedy(5, regex="[a-z]{3} [0-9]"), *(greedy(30 + 8 * n) for n in range(5))]
        expected = engine.generate(prompts, settings, return_logprob=True)
    assert expected[0]["meta_info"]["finish_reason"]["type"] == "stop"

    monkeypatch.setattr(placement, "ON_GPU", ("cpu", "reference"))
    planned, plan_after = [], LookaheadCore._plan_after
    monkeypatch.setattr(
        LookaheadCore, "_plan_after", lambda *a: planned.append(plan_after(*a)) or planned[-1]
    )
    with sgl.Engine(tiny_model, kv_tokens=kv_tokens, device="cpu") as engine:
        assert_same_results(engine.generate(prompts, settings, return_logprob=True), expected)
        assert sum(chunk.follows is not None for step in planned for chunk in step.values()) > 50
        assert (engine.stats()["preemptions"] > 0) == (kv_tokens == 120)
        ids = engine.tokenizer.encode(prompts[0]) + first["output_ids"][:25]
        assert (
            engine.generate(input_ids=ids, sampling_params=greedy(5))["output_ids"]
            == first["output_ids"][25:]
        )
        assert_nothing_held(engine)


def test_the_pool_takes_the_free_memory_and_a_lack_of_it_names_the_setting(tiny_model):
    config, options = OpenedModel(str(tiny_model), False, None).config, EngineOptions()
    assert 16_000 < placement.gpu_pool_tokens(config, options, 2**19, 10**10) < 10**10 / 2**19
    assert placement.gpu_pool_tokens(config, replace(options, kv_tokens=99), 2**19, 10**10) == 99
    with pytest.raises(ValueError, match="lower kv_tokens"):
        placement.gpu_pool_tokens(config, replace(options, kv_tokens=20_000), 2**19, 10**10)
    with pytest.raises(ValueError, match="lower step_tokens, raise tp"):
        placement.gpu_pool_tokens(config, options, 2**19, 10**9)
