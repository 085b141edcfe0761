"""On the SIMD kernels, a request's log-probabilities are the same bits whatever else the engine does."""

import itertools
import random
from collections import Counter
from functools import partial

import pytest

import sglang_repro as sgl
from sglang_repro.runtime.kernels.cpu import runnable_builds
from tests.support.checkpoints import write_checkpoint
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.same_bits import on_threads

pytestmark = pytest.mark.skipif(not runnable_builds(), reason="the extension is not built")

MODELS = {
    "llama": write_checkpoint,
    "gpt2": lambda folder: write_checkpoint(folder, "gpt2"),
    "mixtral": lambda folder: write_checkpoint(folder, "mixtral"),
    "window": lambda folder: write_checkpoint(
        folder,
        "ministral",
        head_dim=12,
        sliding_window=21,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "recurrent": lambda folder: write_qwen3_5(folder, experts=True),
}
QUICK = [("llama", "bfloat16"), ("llama", "int4"), ("recurrent", "float32")]
CASES = [
    case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow)
    for case in itertools.product(MODELS, ["float32", "bfloat16", "int8", "int4"])
]


def random_requests(rng):
    """Three are short. The others branch off one another, near the end of attention's first part of keys."""
    prompts = [rng.choices(range(3, 9), k=length) for length in (1, 5, 12, 530)]
    for _ in range(3):
        shared = rng.choice(prompts[3:])[: rng.choice([rng.randrange(530), rng.randrange(500, 530)])]
        prompts.append(shared + rng.choices(range(3, 9), k=rng.randint(1, 30)))
    sampling = [
        {"temperature": rng.choice([0, 0, 1]), "seed": seed, "max_new_tokens": 24, "ignore_eos": True}
        for seed in range(len(prompts))
    ]
    return list(zip(prompts, sampling, strict=True))


def answers(engine, requests, counts):
    prompts, sampling = map(list, zip(*requests, strict=True))
    replies = engine.generate(
        input_ids=prompts, sampling_params=sampling, return_logprob=True, top_logprobs_num=3
    )
    counts["cached_tokens"] += sum(reply["meta_info"]["cached_tokens"] for reply in replies)
    return [[reply["meta_info"][f"output_{kind}_logprobs"] for kind in ("token", "top")] for reply in replies]


@pytest.mark.parametrize(("family", "precision"), CASES)
def test_a_request_gets_the_bits_that_it_gets_alone_and_cold(tmp_path, family, precision):
    rng, model = random.Random(f"{family} {precision}"), str(MODELS[family](tmp_path))
    start = partial(sgl.Engine, model, **{"quantization" if "int" in precision else "dtype": precision})
    requests, counts = random_requests(rng), Counter()
    with on_threads(1), start(cache="none", step_tokens=1000) as engine:
        assert engine.info().details["same_bits"]
        alone = [answers(engine, [one], counts)[0] for one in requests]

    draft = "none" if family == "recurrent" else "lookup"
    with on_threads(2), start(draft=draft, step_tokens=rng.choice([37, 101, 512])) as engine:
        assert answers(engine, requests, counts) == alone
        assert answers(engine, requests[::-2], counts) == alone[::-2]
        assert counts["cached_tokens"]
        assert draft == "none" or engine.stats()["drafted_tokens"]

    crowded = {"kv_tokens": 50, "admission": "prompt", "max_running": 3}
    with on_threads(1), start(**crowded, step_tokens=7, tree_attention=False) as engine:
        assert answers(engine, requests[:3], counts) == alone[:3]
        assert engine.stats()["preemptions"]
