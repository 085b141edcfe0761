def greedy(max_new_tokens, **settings):
    return {"temperature": 0, "max_new_tokens": max_new_tokens, "ignore_eos": True, **settings}


def assert_nothing_held(engine):
    stats = engine.stats()
    assert stats["running"] == stats["waiting"] == 0
    assert stats["free_tokens"] + stats["evictable_tokens"] == stats["kv_tokens"]
    engine.flush_cache()
    assert engine.stats()["free_tokens"] == stats["kv_tokens"]
