"""Who runs next, what is evicted, and which replica gets a call. `registry.py` names every policy."""
