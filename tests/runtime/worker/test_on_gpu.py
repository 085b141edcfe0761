"""What only a GPU can show. `pytest --gpu` runs these."""

import pytest
import torch

import sglang_repro as sgl
from sglang_repro.inputs.devices import release_gpu_memory
from tests.support.checkpoints import write_adapter, write_checkpoint
from tests.support.engines import assert_nothing_held, assert_same_results, greedy
from tests.support.qwen3_5 import write_qwen3_5
from tests.support.vision import noise, write_vision_checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs --gpu")]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs, and --gpu")

PROMPTS = [f"{'The quick brown fox jumps over the lazy dog. ' * 8}{n} times" for n in range(4)]
SETTINGS = [
    greedy(30),
    greedy(20, temperature=1, top_p=0.9, min_p=0.01, seed=1),
    greedy(25, repetition_penalty=1.2, frequency_penalty=0.5, logit_bias={50: 2}),
    greedy(20, regex="([a-z]{2} is the answer )+"),
]


def engine_on(model, device, **settings):
    kernels = "reference" if device == "cpu" else "triton"
    return sgl.Engine(
        model, device=device, kernels=kernels, **{"dtype": "float32", "kv_tokens": 4096} | settings
    )


def results_on(model, **settings):
    with engine_on(model, **settings) as engine:
        assert not engine.info().warnings
        results = engine.generate(PROMPTS, SETTINGS, return_logprob=True)
        assert_nothing_held(engine)
        return results, engine.stats()


def assert_as_on_the_cpu(model, **settings):
    results, stats = results_on(model, device="cuda", **settings)
    assert_same_results(results, results_on(model, device="cpu")[0])
    assert stats["graph_passes"] > stats["forward_passes"] / 2


@pytest.mark.parametrize("settings", [{}, {"overlap": False}, {"draft": "lookup"}])
def test_graphs_and_sampling_on_the_device_give_the_cpus_results(tiny_model, settings):
    assert_as_on_the_cpu(tiny_model, **settings)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "qwen3"])
def test_other_families_give_the_cpus_results(family, tmp_path):
    assert_as_on_the_cpu(write_checkpoint(tmp_path, family))


def test_freed_windows_give_the_cpus_results(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
    assert_as_on_the_cpu(write_checkpoint(tmp_path, "ministral", sliding_window=8, head_dim=16, **layers))


@pytest.mark.parametrize("experts", [False, True])
def test_recurrent_layers_give_the_cpus_results(experts, tmp_path):
    model = write_qwen3_5(tmp_path, experts)
    assert_same_results(*(results_on(model, device=device)[0] for device in ("cuda", "cpu")))


def test_a_batch_with_and_without_an_adapter_gives_the_cpus_results(tiny_model, tmp_path):
    write_adapter(tmp_path, tiny_model)
    results = []
    for device in ("cuda", "cpu"):
        with engine_on(tiny_model, device, lora_paths={"a": str(tmp_path)}) as engine:
            results.append(engine.generate(PROMPTS, SETTINGS, lora_path=["a", None] * 2, return_logprob=True))
    assert_same_results(*results)


@pytest.mark.parametrize("family", ["llava", "llava_next_video"])
def test_an_image_gives_the_cpus_results(family, tmp_path):
    write_vision_checkpoint(tmp_path, family)
    results = []
    for device in ("cuda", "cpu"):
        with engine_on(tmp_path, device) as engine:
            results.append(
                [engine.generate("<image> is", greedy(8), image_data=noise(0), return_logprob=True)]
            )
    assert_same_results(*results)


def test_kv_comes_back_from_the_host_tier_unchanged(tiny_model):
    with sgl.Engine(tiny_model, dtype="float32", kv_tokens=300, host_kv_tokens=2000) as engine:
        first, _, again = (
            engine.generate([prompt], greedy(8), return_logprob=True)
            for prompt in (PROMPTS[0], "yes or no? " * 50, PROMPTS[0])
        )
        assert engine.stats()["host_cached_tokens"] > 0
    assert_same_results(again, first)


def test_a_stopped_engine_gives_the_memory_back(tiny_model):
    with sgl.Engine(tiny_model) as engine:
        engine.generate("The", greedy(4))
        held = torch.cuda.memory_reserved()
    release_gpu_memory()
    assert torch.cuda.memory_reserved() < held / 10


@two_gpus
def test_an_engine_runs_on_the_gpu_that_was_current_when_it_was_made(tiny_model):
    with torch.cuda.device(1):
        assert_as_on_the_cpu(tiny_model)


@two_gpus
def test_ranks_with_unequal_heads_replay_the_same_graphs(tmp_path):
    assert_as_on_the_cpu(write_checkpoint(tmp_path, num_attention_heads=9, num_key_value_heads=3), tp=2)
