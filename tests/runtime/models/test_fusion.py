"""The model's file is its definition: fusion changes no result, and gives way to any edit."""

import pytest
import torch

import sglang_repro as sgl
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels.batch import build_batch
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.models import registry
from sglang_repro.runtime.models.fusion import fuse
from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.scheduling.schedule_batch import Chunk
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import assert_same_results, greedy

pytestmark = pytest.mark.skipif(not runnable_builds(), reason="the extension is not built")


@pytest.fixture(scope="module", params=["llama", "qwen3", "extreme gates"])
def opened(request, tmp_path_factory):
    """No size is a whole number of vectors."""
    shape = {"hidden_size": 21, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 6}
    shape |= {"intermediate_size": 7, "num_hidden_layers": 3, "attention_bias": True}
    family = "qwen3" if request.param == "qwen3" else "llama"
    model = registry.OpenedModel(str(write_checkpoint(tmp_path_factory.mktemp(family), family, **shape)))
    model.gate_gain = 300 if request.param == "extreme gates" else 1
    return model


@pytest.mark.parametrize("build", runnable_builds())
def test_fused_layers_equal_the_operations_one_by_one(opened, build):
    weights, ops = opened.weights(), CpuKernels(build)
    take, gains = weights.take, {"gate_proj": opened.gate_gain, "down_proj": 1 / opened.gate_gain}
    weights.take = lambda name, *shape: take(name, *shape) * gains.get(name.split(".")[-2], 1)
    model = opened.cls(Loader(opened.config, weights, ops, Shard.of(opened.config)))
    x = torch.randn(41, 21, generator=torch.Generator().manual_seed(0))
    plan = ops.plan(build_batch([Chunk([0] * 41, 0, slot_array(range(41)), 0)], share_prefixes=True))
    for rows in ([], [0], [40, 3, 3, 17], list(range(41))):
        pools, wanted = torch.zeros(2, 3, 2, 1, 41, 6), torch.tensor(rows, dtype=torch.int64)
        fused = fuse(model)(x.clone(), plan, list(pools[0]), wanted)
        torch.testing.assert_close(
            fused, model.forward(x, plan, list(pools[1]))[wanted], atol=2e-5, rtol=2e-5
        )
        torch.testing.assert_close(*pools, atol=2e-5, rtol=2e-5)
    with pytest.raises(ValueError, match="outside the batch"):
        fuse(model)(x, plan, list(pools[0]), torch.tensor([41]))


class Halved(sgl.Llama):
    def mlp(self, x, layer):
        return super().mlp(x, layer) / 2


class Unnormed(sgl.Llama):
    def mlp(self, x, layer):
        ops, (gate_up, down) = self.ops, layer.mlp
        return ops.linear(ops.silu_and_mul(ops.linear(x, gate_up)), down)


class NormedTwice(sgl.Llama):
    def attention(self, x, layer, cache):
        return super().attention(self.ops.rms_norm(x, layer.mlp_norm), layer, cache)


class ShortSighted(sgl.Llama):
    def attention(self, x, layer, cache):
        return super().attention(x, layer, cache._replace(window=2))


class Unrotated(sgl.Llama):
    def attention(self, x, layer, cache):
        ops = self.ops
        q, k, v = ops.split_heads(ops.linear(ops.rms_norm(x, layer.attention_norm), layer.qkv), self.heads)
        return ops.linear(ops.attention(q, k, v, cache), layer.out)


class KeysAsValues(sgl.Llama):
    def attention(self, x, layer, cache):
        ops = self.ops
        q, k, v = ops.split_heads(ops.linear(ops.rms_norm(x, layer.attention_norm), layer.qkv), self.heads)
        return ops.linear(ops.attention(*ops.rope(q, v, self.rope, cache.positions), k, cache), layer.out)


@pytest.mark.parametrize("edited", [Halved, Unnormed, NormedTwice, ShortSighted, Unrotated, KeysAsValues])
def test_an_edit_to_the_equations_takes_effect_on_the_default_kernels(edited, tiny_model, monkeypatch):
    def run(**settings):
        with sgl.Engine(tiny_model, **settings) as engine:
            results = engine.generate(["The quick brown fox"], greedy(6), return_logprob=True)
            return results, engine.info().details["fused"]

    original, is_fused = run()
    assert is_fused
    monkeypatch.setitem(registry._MODELS, "llama", edited)
    (actual, is_fused), (expected, _) = run(), run(kernels="reference")
    assert is_fused == (edited in (Unnormed, ShortSighted))  # The fused layer can do these two.
    assert_same_results(actual, expected)
    assert actual[0]["output_ids"] != original[0]["output_ids"]
