"""A model's file is its definition: whatever it says, a replay gives the same, or is not used."""

import random
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F

import sglang_repro as sgl
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels.batch import build_batch
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.kernels.formats import FORMATS
from sglang_repro.runtime.kernels.formats.dense import Dense
from sglang_repro.runtime.kernels.operands import Experts, Heads, Norm, PagedCache, Rope, Scoring
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.kernels.replay.program import Replay
from sglang_repro.runtime.models import registry
from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.scheduling.schedule_batch import Chunk
from sglang_repro.runtime.worker.recorded_model import RecordedModel
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import assert_same_results, greedy

pytestmark = pytest.mark.skipif(not runnable_builds(), reason="the extension is not built")

WIDTH = 21


def plan_of(ops, rows):
    return ops.plan(build_batch([Chunk([0] * rows, 0, slot_array(range(rows)), 0)], share_prefixes=True))


@pytest.fixture(scope="module", params=["llama", "qwen3", "gpt2", "mixtral", "extreme gates"])
def opened(request, tmp_path_factory):
    """No size is a whole number of vectors."""
    shape = {"hidden_size": WIDTH, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 6}
    shape |= {"intermediate_size": 7, "num_hidden_layers": 3, "attention_bias": True}
    family = request.param.replace("extreme gates", "llama")
    model = registry.OpenedModel(str(write_checkpoint(tmp_path_factory.mktemp(family), family, **shape)))
    model.gate_gain = 300 if request.param == "extreme gates" else 1
    return model


def load(opened, ops):
    weights = opened.weights()
    take, gains = weights.take, {"gate_proj": opened.gate_gain, "down_proj": 1 / opened.gate_gain}
    weights.take = lambda name, *shape: take(name, *shape) * gains.get(name.split(".")[-2], 1)
    model = opened.cls(Loader(opened.config, weights, ops, Shard.of(opened.config)))
    return model, [torch.zeros(cache.pool_shape(41)) for cache in opened.config.caches]


@pytest.mark.parametrize("build", runnable_builds())
def test_each_family_is_one_call_that_equals_the_reference(opened, build):
    (model, pool), (reference, expected_pool) = load(opened, CpuKernels(build)), load(opened, Kernels())
    replay, plan = RecordedModel(model, pool).current(), plan_of(model.ops, 41)
    assert replay.is_one_call
    if not opened.config.experts:  # Norms, RoPE, activations and sums have all joined a neighbour.
        kernels = [one.kernel for one in replay.instructions if one.kernel != "keep"]
        assert kernels == ["product", "attention", "product", "product", "product"] * 3
    x = torch.randn(41, WIDTH, generator=torch.Generator().manual_seed(0))
    expected = reference.forward(x.clone(), plan_of(reference.ops, 41), expected_pool)
    for rows in ([], [0], [40, 3, 3, 17], list(range(41))):
        wanted = torch.tensor(rows, dtype=torch.int64)
        for actual in (replay(x, plan, wanted), model.forward(x, plan, pool, wanted)):
            torch.testing.assert_close(actual, expected[wanted], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(pool, expected_pool, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="outside the batch"):
        replay(x, plan, torch.tensor([41]))


def random_forward(seed, kernels, with_torch):
    """Some operations on any of the earlier results, so that these are shared, or never used."""
    torch.manual_seed(seed)
    heads, width = Heads(3, 1, 8), 24

    def matrix(outputs, inputs=width, gated=False):
        return kernels.pack(torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs) / 4, gated=gated)

    square, qkv, gate_ups = (
        matrix(width),
        matrix(40),
        [matrix(2 * width, gated=gated) for gated in (False, True)],
    )
    experts = Experts(
        matrix(3), [matrix(10, gated=True) for _ in range(3)], [matrix(width, 5) for _ in range(3)], 2
    )
    wide, narrow = (Norm(torch.rand(size) + 0.5, 1e-2, torch.randn(size) / 4) for size in (width, 8))
    ropes, pools = [Rope(torch.rand(pairs), 1.1) for pairs in (4, 1)], list(torch.zeros(12, 2, 1, 9, 8))
    odd_scoring, to_one = Scoring(0.3, 2.0, torch.randn(3)), matrix(1)

    def forward(ops, x, plan):
        rng, results = random.Random(seed), [x]

        def attention(x):
            parts = list(ops.split_heads(ops.linear(x, qkv) * rng.choice([1, 0.5]), heads))
            for _ in range(rng.randrange(6)):
                at, change = rng.randrange(3), rng.choice(of_heads)
                parts[at] = change(parts[at])
            q, k, v = parts
            cache = PagedCache(pools[len(results) - 1], plan, rng.choice([2, 99]))
            return ops.attention(q, k, rng.choice([k, v]), cache, rng.choice([Scoring(), odd_scoring]))

        of_heads = [
            lambda x: ops.rms_norm(x, narrow),
            lambda x: ops.layer_norm(x, narrow),
            lambda x: ops.rope(x, x, rng.choice(ropes), plan.positions)[0],
            lambda x: x * 0.7,
            lambda x: ops.gelu(x) + x,
        ]
        of_rows = [
            attention,
            lambda x: ops.linear(x, square),
            lambda x: rng.choice(results) + ops.linear(x, square),
            lambda x: ops.silu_and_mul(ops.linear(x, rng.choice(gate_ups))),
            lambda x: ops.gelu(x, rng.choice(["tanh", "erf", "quick"])),
            lambda x: ops.rms_norm(x, wide),
            lambda x: ops.layer_norm(x, rng.choice([wide, wide._replace(bias=None)])),
            lambda x: ops.experts(x, experts),
            lambda x: ops.gated(x, rng.choice(results), rng.choice(["sigmoid", "silu"])),
            lambda x: ops.gated(x, ops.linear(rng.choice(results), to_one)),
            lambda x: x + rng.choice(results),
            lambda x: rng.choice([lambda: 0.5 * x, lambda: x / 3])(),
        ]
        if with_torch:
            of_heads.append(lambda x: x.flip(-1))
            of_rows += [torch.tanh, lambda x: x - x.mean(dim=0), lambda x: x.view(x.shape[0], -1)]
        for _ in range(12):
            results.append(rng.choice(of_rows)(rng.choice([results[-1], results[-1], rng.choice(results)])))
        return rng.choice(results[-2:])

    return forward, pools


@pytest.mark.parametrize("with_torch", [False, True])
def test_any_mix_of_operations_is_replayed(with_torch):
    ops, wanted = CpuKernels(runnable_builds()[0]), torch.tensor([8, 2])
    for seed in range(60):
        (forward, pools), (definition, expected_pools) = (
            random_forward(seed, one, with_torch) for one in (ops, Kernels())
        )
        replay, x = Replay(forward, ops, 24), torch.randn(9, 24)
        assert replay.is_one_call or with_torch
        expected = definition(Kernels(), x.clone(), plan_of(Kernels(), 9))[wanted]
        torch.testing.assert_close(replay(x, plan_of(ops, 9), wanted), expected, atol=2e-4, rtol=2e-4)
        torch.testing.assert_close(pools, expected_pools, atol=2e-4, rtol=2e-4)


VECTOR = torch.linspace(-1, 1, 72)


def in_place(x, y):
    x *= 0.5  # This is the residual stream.
    return y


def through_a_view(x, y):
    y[:, :9].zero_()
    return y


def forgiving(x, y):
    try:
        return y * float(x.abs().max() > 0) * 2
    except Exception:
        return y


EDITS = {
    "a scale": ("one call", lambda x, y: y / 2),
    "its own input": ("one call", lambda x, y: (x + y.float()) * 0.5),
    "a constant": ("split", lambda x, y: y + VECTOR * 2),
    "a function": ("split", lambda x, y: F.softplus(y) * y.topk(2).values[:, 1:].to(x.device)),
    "halves": ("split", lambda x, y: torch.cat([y[:, y.shape[-1] // 2 :], y[:, : y.size(1) // 2]], dim=1)),
    "another precision": ("split", lambda x, y: y.double() * 2),
    "the batch's size as a shape": ("split", lambda x, y: y.view(x.shape[0], 2, -1).flip(1).flatten(1)),
    "a branch on data": ("unrecorded", lambda x, y: y * 2 if x.abs().max() > 0 else y),
    "a branch that is caught": ("unrecorded", forgiving),
    "a branch on the length": ("unrecorded", lambda x, y: y * 2 if len(x) == 1 else y),
    "a branch on the shape": ("unrecorded", lambda x, y: y * 2 if x.shape[0] in (1, 2) else y),
    "a branch on another size": ("unrecorded", lambda x, y: y * 2 if x.T.shape[1] == 1 else y),
    "a branch on the count": ("unrecorded", lambda x, y: y * 2 if x.numel() == 72 else y),
    "a mask": ("unrecorded", lambda x, y: y * x[x > -1e9].sign().abs().mean() * 2),
    "in place": ("unrecorded", in_place),
    "in place, through a view": ("unrecorded", through_a_view),
    "NumPy": ("unrecorded", lambda x, y: torch.from_numpy(y.numpy() * 2)),
    "a random number": ("unrecorded", lambda x, y: y * (2 + random.random() * 1e-9)),
}


@pytest.fixture
def run_as(tiny_model):
    """Makes a model of this class, and returns it with its recording and a function that runs a step."""
    opened = registry.OpenedModel(str(tiny_model))

    def make(cls, ops):
        model = cls(Loader(opened.config, opened.weights(), ops, Shard.of(opened.config)))
        pool = [torch.zeros(cache.pool_shape(9)) for cache in opened.config.caches]
        recorded = RecordedModel(model, pool)

        @torch.inference_mode()
        def step(rows):
            x, plan = torch.randn(rows, 72, generator=torch.Generator().manual_seed(0)), plan_of(ops, rows)
            replay = recorded.current()
            return (replay(x, plan, torch.arange(rows)) if replay else model.forward(x, plan, pool)).float()

        return model, recorded, step

    return lambda cls: [make(cls, ops) for ops in (CpuKernels(runnable_builds()[0]), Kernels())]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_takes_effect_and_costs_no_more_than_it_must(name, run_as):
    how, edit = EDITS[name]

    class Edited(sgl.Llama):
        def mlp(self, x, layer):
            return edit(x, super().mlp(x, layer)).float()

    (_, recorded, actual), (_, _, expected) = run_as(Edited)
    replay = recorded.current()
    assert how == ("unrecorded" if not replay else "one call" if replay.is_one_call else "split")
    if replay:
        assert sum(one.kernel == "product" for one in replay.instructions) == 8
    for rows in (9, 1, 3):
        torch.testing.assert_close(actual(rows), expected(rows), atol=1e-3, rtol=1e-4)


class Counting(sgl.Llama):
    calls = 0

    def mlp(self, x, layer):
        self.calls += 1
        return super().mlp(x, layer) * (2 if self.calls > 5 else 1)


class Averaging(sgl.Llama):
    def mlp(self, x, layer):
        layer.mean = 0.5 * getattr(layer, "mean", 0) + x.mean(dim=0)
        return super().mlp(x + layer.mean, layer)


class Summing(sgl.Llama):
    def __init__(self, load):
        super().__init__(load)
        self.total = torch.zeros(72)

    def mlp(self, x, layer):
        return super().mlp(x + self.total.add_(x.mean(dim=0)), layer)


class Counter:
    def __init__(self):
        self.counts = {}

    def __call__(self, key):
        self.counts[key] = self.counts.get(key, 0) + 1
        return self.counts[key]


COUNT = Counter()


class CountingElsewhere(sgl.Llama):
    def mlp(self, x, layer):
        return super().mlp(x, layer) * self.gain

    @property
    def gain(self):
        return 2 if COUNT(id(self)) > 5 else 1


@pytest.mark.parametrize("cls", [Counting, CountingElsewhere, Averaging, Summing])
def test_a_model_that_keeps_state_runs_each_step_as_if_it_had_never_been_recorded(cls, run_as):
    (_, recorded, actual), (_, _, expected) = run_as(cls)
    assert not recorded.current()
    for rows in (9, 1, 3, 2):
        torch.testing.assert_close(actual(rows), expected(rows), atol=1e-3, rtol=1e-4)


def test_a_model_that_collects_activations_gets_real_ones_only(run_as):
    seen = []

    class Collecting(sgl.Llama):
        def mlp(self, x, layer):
            seen.append(x)
            return super().mlp(x, layer)

    (_, _, step), _ = run_as(Collecting)
    step(5)
    assert [(len(one), one.device.type) for one in seen] == [(5, "cpu")] * 2


STRENGTH = 1.0


def test_a_setting_that_is_changed_between_steps_takes_effect(run_as, monkeypatch):
    vector, knobs, closed = torch.zeros(72), {"scale": [1.0]}, 1.0

    class Steered(sgl.Llama):
        gains: ClassVar = [1.0]

        def mlp(self, x, layer):
            scale = STRENGTH * knobs["scale"][0] * closed * self.gains[0] * getattr(self, "own", 1.0)
            return super().mlp(x, layer) * scale * self.config.settings.initializer_range + vector * 2

    def close():
        nonlocal closed
        closed = 1.5

    (model, recorded, actual), (reference, _, expected) = run_as(Steered)
    changes = [
        lambda: monkeypatch.setitem(globals(), "STRENGTH", 20.0),
        lambda: knobs["scale"].insert(0, 2.0),
        close,
        lambda: setattr(Steered, "gains", [0.5]),
        lambda: [setattr(one, "own", 3.0) for one in (model, reference)],
        lambda: setattr(model.config.settings, "initializer_range", 0.01),
        lambda: vector.fill_(1),
        lambda: setattr(Steered, "mlp", sgl.Llama.mlp),
    ]
    for change in changes:
        before, replay = actual(4), recorded.current()
        assert recorded.current() is replay is not None
        change()
        torch.testing.assert_close(actual(4), expected(4), atol=1e-3, rtol=1e-4)
        assert not torch.allclose(actual(4), before)


def test_a_format_that_the_extension_lacks_multiplies_between_its_programs(tiny_model, monkeypatch):
    class Rounded(Dense):
        def __init__(self, weight, bias, dtype):
            super().__init__((weight * 8).round() / 8, bias, torch.float32)

        def __getitem__(self, rows):
            return self.weight[rows]

    monkeypatch.setitem(FORMATS, "rounded", Rounded)
    opened, results = registry.OpenedModel(str(tiny_model)), []
    for ops in (Kernels(quantization="rounded"), CpuKernels(runnable_builds()[0], quantization="rounded")):
        model = sgl.Llama(Loader(opened.config, opened.weights(), ops, Shard.of(opened.config)))
        pool = [torch.zeros(cache.pool_shape(5)) for cache in opened.config.caches]
        x, plan, replay = (
            model.embed(torch.arange(5), None),
            plan_of(ops, 5),
            RecordedModel(model, pool).current(),
        )
        results.append(
            replay(x, plan, torch.arange(5)) if ops.name == "cpu" else model.forward(x, plan, pool)
        )
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["a scale", "a function", "a branch on data"])
def test_an_engine_says_whether_its_layers_are_one_call(name, tiny_model, monkeypatch):
    how, edit = EDITS[name]

    class Edited(sgl.Llama):
        def mlp(self, x, layer):
            return edit(x, super().mlp(x, layer))

    def run(**settings):
        with sgl.Engine(tiny_model, step_tokens=4, **settings) as engine:
            results = engine.generate(
                ["The quick brown fox jumps over", "The"], greedy(6), return_logprob=True
            )
            return results, engine.info().details["fused"]

    monkeypatch.setitem(registry._MODELS, "llama", Edited)
    (actual, is_fused), (expected, _) = run(), run(kernels="reference")
    assert is_fused == (how == "one call")
    assert_same_results(actual, expected)
