import itertools

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

import sglang_repro as sgl
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels.batch import build_batch
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.kernels.operands import DeltaRule, RecurrentCache
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.kernels.replay.program import Replay
from sglang_repro.runtime.scheduling.schedule_batch import NO_STATE, Chunk, StateRun
from tests.support.checkpoints import load_transformers
from tests.support.engines import greedy
from tests.support.qwen3_5 import write_qwen3_5


@pytest.mark.parametrize(
    "settings", [{}, {"experts": True, "attention_bias": True, "tie_word_embeddings": True}]
)
def test_it_equals_transformers(tmp_path, settings):
    judge = load_transformers(write_qwen3_5(tmp_path, **settings))
    prompts = [[3 + n * n % 300 for n in range(length)] for length in (1, 2, 150)]
    for kernels in ("auto", "reference"):
        with sgl.Engine(str(tmp_path), kernels=kernels) as engine:
            assert engine.info().details["fused"] == (kernels == "auto" and bool(runnable_builds()))
            replies = engine.generate(input_ids=prompts, sampling_params=greedy(5), return_logprob=True)
        for prompt, reply in zip(prompts, replies, strict=True):
            judge.assert_greedy(prompt, reply)


class Layer:
    """The two operations in a row, on states that start as NaN."""

    def __init__(self, build, key_heads, heads, key_size, value_size, kernel):
        torch.manual_seed(0)
        self.sizes = [key_heads * key_size, key_heads * key_size, heads * value_size]
        self.channels, self.key_size, self.value_size = sum(self.sizes), key_size, value_size
        self.taps = torch.randn(kernel, self.channels)
        # From a head that forgets nothing to one that forgets all at once.
        self.rule = DeltaRule(key_heads, torch.logspace(-4, 3, heads), torch.randn(heads))
        shapes = (kernel - 1, self.channels), (heads, key_size, value_size)
        self.states = [torch.full((4, *shape), torch.nan) for shape in shapes]
        self.ops = Kernels() if build == "reference" else CpuKernels(build)
        self.to_gates = torch.randn(2 * heads, self.channels) / self.channels**0.5
        self.packed = self.ops.pack(self.to_gates)
        self.replay = None if build == "reference" else Replay(self.forward, self.ops, self.channels)

    def forward(self, ops, x, plan):
        cache = RecurrentCache(self.states, plan)
        qkv = ops.causal_conv(x, self.taps, cache)
        return ops.delta_rule(qkv, ops.linear(x, self.packed), self.rule, cache)

    def __call__(self, *parts):
        """Each part is rows and their runs. Later parts get earlier rows of the batch."""
        chunks = [
            Chunk([0] * len(x), 0, slot_array([9 - n] * len(x)), 0, state_runs=[StateRun(*r) for r in runs])
            for n, (x, runs) in enumerate(parts)
        ]
        plan, x = (
            self.ops.plan(build_batch(chunks, share_prefixes=False)),
            torch.cat([x for x, _ in parts[::-1]]),
        )
        y = self.replay(x, plan, torch.arange(len(x))) if self.replay else self.forward(self.ops, x, plan)
        return y.split([len(x) for x, _ in parts[::-1]])[::-1]

    def as_in_transformers(self, x):
        padded = F.pad(x.T, (len(self.taps) - 1, 0))
        q, k, v = F.silu(F.conv1d(padded, self.taps.T[:, None], groups=self.channels)).T.split(self.sizes, 1)
        q, k = (one.unflatten(1, (-1, self.key_size)) for one in (q, k))
        a, b = (x @ self.to_gates.T).chunk(2, dim=1)
        decays = -self.rule.rates * F.softplus(a + self.rule.biases)
        inputs = (one[None] for one in (q, k, v.unflatten(1, (-1, self.value_size)), decays, b.sigmoid()))
        return torch_recurrent_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0][0]


@pytest.mark.parametrize("build", ["reference", *runnable_builds()])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 1), (2, 6, 7, 70, 4), (2, 2, 128, 128, 2)])
def test_the_recurrence_goes_on_from_any_state_and_leaves_its_checkpoints(build, shape):
    layer = Layer(build, *shape)
    x, other = torch.randn(2, 140, layer.channels)
    (whole,) = layer((x, [(140, NO_STATE, 0)]))
    torch.testing.assert_close(whole, layer.as_in_transformers(x), atol=2e-5, rtol=0)

    # The second part branches off at a checkpoint that the first writes in the same batch.
    first, branch = layer((x[:70], [(1, NO_STATE, 1), (3, 1, 2), (70, 2, 1)]), (other[:5], [(5, 2, 3)]))
    rest = [layer((x[a:b], [(b - a, 1, 1)]))[0] for a, b in itertools.pairwise([70, 71, 73, 140])]
    (again,) = layer((x[3:9], [(6, 2, 3)]))
    close = {"atol": 2e-5 if build == "reference" else 0, "rtol": 0}
    torch.testing.assert_close(torch.cat([first, *rest]), whole, **close)
    torch.testing.assert_close(again, whole[3:9], **close)
    expected = layer.as_in_transformers(torch.cat([x[:3], other[:5]]))[3:]
    torch.testing.assert_close(branch, expected, atol=2e-5, rtol=0)
    if build != "reference":
        with pytest.raises(ValueError, match="outside the pool"):
            layer((x, [(140, 0, 4)]))
