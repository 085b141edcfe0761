"""An outside check on the tree: the same calls through our engine, and through SGLang's own RadixCache."""

import itertools
import random
import runpy
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.load.driver import run_repeat
from sglang_repro.runtime.simulation.engine import SimulatedEngine
from sglang_repro.workloads import (
    generative_agents,
    llm_judge,
    mmlu,
    react,
    skeleton_of_thought,
    tree_of_thought,
)
from tests.support.peers import peer_python

pytestmark = pytest.mark.peers

WORKLOADS = {
    mmlu: 64,
    react: 8,
    generative_agents: 100,
    tree_of_thought: 3,
    skeleton_of_thought: 8,
    llm_judge: 6,
}
UNLIMITED = 500_000


@pytest.fixture(scope="module")
def radix_cache():
    """The release of the paper's time. Its one file needs only torch, which the peer's environment lacks."""
    environment = peer_python("sglang-paper", "--no-deps sglang==0.1.12").parents[1]
    [file] = environment.glob("lib/*/site-packages/sglang/srt/managers/router/radix_cache.py")
    made = runpy.run_path(str(file))["RadixCache"]
    # Its recency is the wall clock's, on which two uses can tie.
    made.reset.__globals__["time"] = SimpleNamespace(time=itertools.count().__next__)
    return made


def simulated(kv_tokens, **settings):
    return SimulatedEngine(hardware="a10g", kv_tokens=kv_tokens, step_tokens=8192, **settings)


@cache
def calls_of(module, data_dir):
    """Each prompt and its output's length, with the programs taking turns."""
    workload = module.build(DataSource(str(data_dir)), "small", WORKLOADS[module])
    with simulated(UNLIMITED) as engine:
        outcomes = run_repeat(workload.tasks, engine, 64, workload.name).outcomes
    turns = itertools.zip_longest(*(outcome.calls for outcome in outcomes))
    replies = [call.reply for calls in turns for call in calls if call]
    return [(tuple(reply.prompt_ids), len(reply.output_ids)) for reply in replies]


def through_our_engine(calls, kv_tokens, **settings):
    """One at a time, so that no scheduler has a say."""
    with simulated(kv_tokens, **settings) as engine:
        replies = [
            engine.generate(None, {"max_new_tokens": length, "ignore_eos": True}, input_ids=list(prompt))
            for prompt, length in calls
        ]
        evicted = engine.stats()["evicted_tokens"]
    served = [(prompt, tuple(reply["output_ids"])) for (prompt, _), reply in zip(calls, replies, strict=True)]
    return served, [reply["meta_info"]["cached_tokens"] for reply in replies], evicted


def through_theirs(tree, served, kv_tokens):
    """The tree only stores and evicts when told to. It is told what our scheduler tells ours."""
    hits, evicted = [], 0

    def hold(tokens):
        slots, node = tree.match_prefix(tokens)
        tree.inc_ref_counter(node)
        return len(slots), node

    def make_room(outside):
        nonlocal evicted
        before = tree.total_size()
        tree.evict(before + outside - kv_tokens, len)
        evicted += before - tree.total_size()

    for prompt, output in served:
        hit, prefix = hold(prompt[:-1])  # The last token's logits are needed.
        hits.append(hit)
        make_room(len(prompt) - hit)
        tree.insert(prompt, torch.zeros(len(prompt)))
        _, whole = hold(prompt)
        tree.dec_ref_counter(prefix)
        computed = prompt + output[:-1]
        make_room(len(computed) - len(prompt))
        tree.insert(computed, torch.zeros(len(computed)))
        tree.dec_ref_counter(whole)
    return hits, evicted


@pytest.mark.parametrize("pool", [None, 4, 2, 1.1], ids=lambda times: f"{times}-longest-calls")
@pytest.mark.parametrize("module", WORKLOADS, ids=lambda one: one.__name__.rpartition(".")[2])
def test_every_call_has_the_same_hit(module, pool, radix_cache, data_dir):
    calls = calls_of(module, data_dir)
    kv_tokens = int(pool * max(len(prompt) + length for prompt, length in calls)) if pool else UNLIMITED
    served, hits, evicted = through_our_engine(calls, kv_tokens)
    assert (hits, evicted) == through_theirs(radix_cache(), served, kv_tokens)
    assert sum(hits) > 0
    assert evicted > 0 or pool in (None, 4)


def returning_calls(seed):
    """Prompts that repeat, extend or cut short earlier ones. Workloads seldom come back to an old leaf."""
    rng, prompts = random.Random(seed), [()]
    for _ in range(200):
        earlier = rng.choice(prompts[-30:])
        kept = earlier[: rng.choice([100, 100, rng.randrange(100)])]
        prompts.append(kept + tuple(rng.choices(range(100, 999), k=rng.choice([0, 9, 40]) if kept else 40)))
    return [(prompt, 1 + len(prompt) % 5) for prompt in prompts[1:]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("eviction", "is_theirs"), [("lru", True), ("fifo", False)])
def test_returning_calls_tell_the_order_of_eviction(seed, eviction, is_theirs, radix_cache):
    served, hits, evicted = through_our_engine(returning_calls(seed), 500, eviction=eviction)
    assert ((hits, evicted) == through_theirs(radix_cache(), served, 500)) == is_theirs
