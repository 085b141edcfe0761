"""vLLM's prefix cache, as of version 0.32 (December 2026): https://docs.vllm.ai/en/latest/design/prefix_caching/

It reuses whole blocks. Of a window or a recurrent state it keeps only what the end of a prompt needs, and a
place where prompts part (`prefix_cache_retention_interval` in its `config/cache.py`).
"""

from collections.abc import Sequence

from sglang_repro.inputs.layer_cache import LayerCache, WindowCache
from sglang_repro.traffic.engines.rules import Rules

BLOCK = 16


def rules(caches: Sequence[LayerCache]) -> Rules:
    if state := max((cache.state_bytes for cache in caches), default=0):
        # A block of one layer's keys, in 16 bits, grows until it holds one layer's state.
        block_bytes = 2 * BLOCK * max(cache.numbers_per_token for cache in caches)
        return Rules("vllm", BLOCK * -(-state // block_bytes), checkpoints=_ends_and_branches)
    window = max((cache.window for cache in caches if isinstance(cache, WindowCache)), default=0)
    return Rules("vllm", BLOCK, checkpoints=_ends_and_branches if window else None, window=window)


def _ends_and_branches(length: int, match: int) -> tuple[int, int]:
    return match, length - 1
