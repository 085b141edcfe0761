import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from tests.support.simulation import Simulation


@given(st.integers(0, 2**32), st.sampled_from(["radix", "table"]))
def test_the_front_is_what_matching_every_waiting_sequence_would_give(seed, cache):
    rng = random.Random(seed)
    simulation = Simulation(150, cache=cache, step_tokens=30)
    scheduler = simulation.scheduler
    for _ in range(25):
        for _ in range(2):
            simulation.add([key for _ in range(rng.randint(1, 6)) for key in [rng.randrange(2)] * 13])
        simulation.step()
        waiting = [sequence for sequence in simulation.live if sequence not in scheduler.running]
        if waiting:
            naive = max(waiting, key=lambda s: scheduler.index.match_length(s.tokens, s.reusable))
            assert scheduler.waiting.front(step=0) is naive


@pytest.mark.parametrize("cache", ["radix", "table"])
def test_matches_for_each_sequence_stay_few_with_thousands_waiting(cache):
    def matches_per_sequence(count):
        rng = random.Random(0)
        scheduler = EngineOptions(cache=cache).scheduler_factory()(2000)
        match, calls = scheduler.index.match_length, []
        scheduler.index.match_length = lambda keys, limit: calls.append(limit) or match(keys, limit)
        for _ in range(count):
            scheduler.add(TokenSequence([rng.randrange(5)] * 100 + [rng.randrange(8) for _ in range(40)]))
        while step := scheduler.schedule():
            for sequence in step:
                if not sequence.uncomputed:
                    scheduler.remove(sequence)
        assert not scheduler.waiting
        return len(calls) / count

    assert matches_per_sequence(5000) < min(10, 1.6 * matches_per_sequence(500))
