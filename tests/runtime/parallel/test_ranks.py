"""Tensor parallelism, with real processes over gloo."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import Pipe
from threading import Barrier
from types import SimpleNamespace

import httpx2
import pytest

import sglang_repro as sgl
from sglang_repro.runtime.core.assembly import make_core
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.parallel.ranks import Ranks
from sglang_repro.runtime.policies.checkpoints.basic import EveryFewTokens
from sglang_repro.runtime.worker.placement import place
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import assert_same_results, greedy
from tests.support.processes import descendants, is_gone
from tests.support.servers import serving, wait_until

PROMPTS = ["The quick brown fox jumps over the lazy dog", "The quick brown fox sleeps", "Question:"]
SETTINGS = [greedy(12), greedy(12, frequency_penalty=1), greedy(12, regex="([a-z]{2} is the )+")]


def rank_processes():
    return [pid for pid, command in descendants(os.getpid()).items() if "parallel.rank_process" in command]


SHAPES = {
    "llama": {"num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True},
    "mixtral": {"num_local_experts": 4, "num_key_value_heads": 1, "intermediate_size": 101},
    "gpt2": {"n_inner": 101, "num_key_value_heads": 6},
}


class ThreadRanks:
    """Two shards in this process, which spares the seconds that a rank takes to import torch."""

    def __init__(self, model, options, device):
        self.counts, self._parts, self._barrier = {}, [None, None], Barrier(2, timeout=60)
        shards = [Shard.of(model.config, rank, 2, partial(self._sum, rank)) for rank in range(2)]
        self._threads = ThreadPoolExecutor(2)
        self._runners, (self.placement, _) = zip(
            *(place(model, options, device, one) for one in shards), strict=True
        )
        self.stop, self.failure = self._threads.shutdown, lambda: None

    def launch(self, chunks):
        first, _ = self._threads.map(lambda runner: runner.launch(chunks), self._runners)
        return first

    def _sum(self, rank, x):
        self._parts[rank] = x
        self._barrier.wait()
        total = self._parts[0] + self._parts[1]
        self._barrier.wait()
        return x.copy_(total)


@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
def test_two_shards_give_what_the_whole_model_gives(family, tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path, family, **SHAPES[family])
    monkeypatch.setattr("sglang_repro.runtime.engine.Ranks", ThreadRanks)
    with sgl.Engine(model, kv_tokens=500) as whole, sgl.Engine(model, tp=2, kv_tokens=500) as split:
        assert_same_results(*(one.generate(PROMPTS, SETTINGS, return_logprob=True) for one in (split, whole)))


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(one, marks=pytest.mark.slow) for one in ("mixtral", "gpt2"))]
)
def test_two_ranks_give_what_one_gives_and_a_dead_one_fails_the_run(family, tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path, family, **SHAPES[family])
    with sgl.Engine(model) as engine:
        expected = engine.generate(PROMPTS, SETTINGS, return_logprob=True)
    if family == "llama":  # As on a GPU.
        monkeypatch.setattr(
            "sglang_repro.runtime.engine.make_core",
            lambda options, placement, *rest: make_core(options, replace(placement, runs_ahead=True), *rest),
        )

    class Unpicklable(EveryFewTokens):
        pass

    settings = {"kv_tokens": 4100, "host_kv_tokens": 5000, "checkpoints": Unpicklable(8)}
    with sgl.Engine(model, tp=2, **settings) as engine, serving(engine) as url:
        assert_same_results(engine.generate(PROMPTS, SETTINGS, return_logprob=True), expected)
        engine.generate(input_ids=[[n] * 1025 for n in range(10, 14)], sampling_params=greedy(1))  # Evicts.
        assert_same_results(engine.generate(PROMPTS, SETTINGS, return_logprob=True), expected)
        assert engine.stats()["host_cached_tokens"] > 0
        ranks = rank_processes()
        assert len(ranks) == 2
        victim, stream = int(family == "llama"), engine.generate("The", greedy(4000), stream=True)
        assert httpx2.get(f"{url}/health").status_code == 200
        if family != "gpt2":  # That one dies while the engine is idle.
            next(stream)
        os.kill(ranks[victim], signal.SIGKILL)
        wait_until(lambda: httpx2.get(f"{url}/health").status_code == 503)
        with pytest.raises(sgl.BackendError, match=f"rank {victim} of tp=2 was killed by SIGKILL"):
            list(stream)
        assert all(map(is_gone, ranks))


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (15, 5), (32, 8), (8, 1), (64, 8)])
def test_shards_cover_every_head_once_and_each_query_has_its_kv_head(heads, kv_heads):
    config = SimpleNamespace(heads=heads, kv_heads=kv_heads, mlp_size=101, expert_size=0, head_size=8)
    for ranks in range(1, heads + 1):
        shards = [Shard.of(config, rank, ranks) for rank in range(ranks)]
        assert [head for shard in shards for head in shard.query_heads] == list(range(heads))
        assert [column for shard in shards for column in range(101)[shard.mlp]] == list(range(101))
        assert all(
            {q // (heads // kv_heads) for q in s.query_heads} == set(s.kv_heads) != set() for s in shards
        )
    with pytest.raises(ValueError, match="more than the model's"):
        Shard.of(config, 0, heads + 1)


def test_a_rank_that_fails_at_start_up_is_heard_while_an_earlier_one_hangs():
    ranks, (ours, theirs) = Ranks.__new__(Ranks), zip(Pipe(), Pipe(), strict=True)
    ranks._pipes, ranks._processes = list(ours), []
    theirs[1].send(ValueError("no room for graphs"))
    with pytest.raises(ValueError, match="no room for graphs"):
        ranks._gather()


def test_a_rank_that_raises_in_a_step_is_never_waited_for_again():
    ranks, (ours, theirs) = Ranks.__new__(Ranks), Pipe()
    vars(ranks).update(_pipes=[ours], _processes=[], _failure=None, stop=ours.close)
    theirs.send(ValueError("a bug in the model"))
    for _ in range(2):
        with pytest.raises(sgl.BackendError, match="a bug in the model"):
            ranks.launch([])()
