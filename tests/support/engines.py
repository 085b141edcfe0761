import pytest


def greedy(max_new_tokens, **settings):
    return {"temperature": 0, "max_new_tokens": max_new_tokens, "ignore_eos": True, **settings}


def assert_nothing_held(engine):
    stats = engine.stats()
    assert stats["running"] == stats["waiting"] == 0
    assert stats["free_tokens"] + stats["evictable_tokens"] == stats["kv_tokens"]
    engine.flush_cache()
    assert engine.stats()["free_tokens"] == stats["kv_tokens"]


def assert_same_results(actual, expected):
    """Tokens and their log-probabilities."""
    assert [one["output_ids"] for one in actual] == [one["output_ids"] for one in expected]
    ours, theirs = (
        [entry[0] or 0 for one in results for entry in one["meta_info"]["output_token_logprobs"]]
        for results in (actual, expected)
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
