import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_repro.traffic.cache.belady import offline_cached_tokens
from sglang_repro.traffic.cache.optimal import Use, optimal_cached_tokens


def uses(*prompts):
    return [Use(len(prompt), len(prompt) - 1, tuple(prompt)) for prompt in prompts]


@pytest.mark.parametrize(("capacity", "cached"), [(4, 0), (8, 4), (9, 5), (12, 6)])
def test_it_keeps_what_comes_back_soonest(capacity, cached):
    assert offline_cached_tokens(uses(b"aaaa", b"bbbb", b"cccc", b"aaaa", b"bbbb"), capacity) == cached


@given(st.lists(st.lists(st.integers(0, 1), min_size=6, max_size=6), max_size=12))
def test_more_room_never_hurts_and_enough_gives_the_optimum(prompts):
    cached = [offline_cached_tokens(uses(*prompts), capacity) for capacity in (6, 9, 14, 72)]
    assert cached == sorted(cached)
    assert cached[-1] == optimal_cached_tokens(uses(*prompts))
