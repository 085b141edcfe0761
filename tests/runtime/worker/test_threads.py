"""The governor, on a machine whose clock and load the test sets."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import sglang_repro as sgl
from sglang_repro.runtime.worker import threads
from tests.support.engines import greedy


@pytest.fixture
def run(monkeypatch):
    """Runs steps of 30 ms on eight CPUs, beside others' load, and gives the threads of the last."""
    world = SimpleNamespace(now=5.0, ours=0.0, others=0.0, threads=None)
    monkeypatch.setattr(
        threads, "time", SimpleNamespace(monotonic=lambda: world.now, process_time=lambda: world.ours)
    )
    monkeypatch.setattr(threads, "allowed_cpus", lambda: list(range(8)))
    monkeypatch.setattr(threads, "_busy_seconds", lambda _: world.ours + world.others)
    monkeypatch.setattr(threads, "use_threads", lambda count: setattr(world, "threads", count))
    governor = threads.ThreadGovernor(6)

    def run(others, steps=9, idle_s=0):
        world.now, world.others = world.now + idle_s, world.others + 8 * idle_s
        for _ in range(steps):
            with governor.fitted():
                world.now += 0.03
                world.ours += 0.03 * world.threads
                world.others += 0.03 * others
        return world.threads

    return run


def test_cores_that_others_take_are_left_to_them_and_taken_back(run):
    assert [run(others) for others in (0, 2.3, 2.5, 5, 8, 0.2)] == [6, 6, 5, 3, 1, 6]


def test_what_ran_while_the_engine_was_idle_does_not_count(run):
    assert (run(0), run(0, steps=1, idle_s=10), run(0)) == (6, 6, 6)


def test_fewer_threads_change_no_result_and_no_other_threads_count(tiny_model, monkeypatch):
    def on_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    before, use_threads, results = (torch.get_num_threads(), on_a_new_thread()), threads.use_threads, []
    with sgl.Engine(tiny_model, cache="none") as engine:
        for count in (3, 1):
            monkeypatch.setattr(threads, "use_threads", lambda _, count=count: use_threads(count))
            results.append(engine.generate("The quick brown fox " * 20, greedy(8), return_logprob=True))
            assert engine._loop.ask(lambda _: torch.get_num_threads()) == count
    assert results[0] == results[1]
    assert (torch.get_num_threads(), on_a_new_thread()) == before
