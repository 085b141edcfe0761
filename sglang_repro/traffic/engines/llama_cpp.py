"""llama.cpp's server with its default settings, as llama-cpp-python 0.3.36 has it (December 2026):
https://github.com/ggml-org/llama.cpp/tree/master/tools/server

A request reuses the prompt of one slot, and overwrites the rest of it. Prompts that leave a slot are kept in
host memory, but are looked at only if the slot would lose most of its own.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sglang_repro.inputs.layer_cache import LayerCache, WindowCache
from sglang_repro.traffic.engines.rules import Call, Remedy, Rules
from sglang_repro.traffic.layout.prefix_tree import PrefixTree

# Shares: of the new prompt that a slot must have, of a slot's prompt that must stay, and of a saved one's.
LEAST_SIMILAR, LEAST_KEPT, LEAST_LOADED = 0.1, 0.5, 0.25
HOST_BYTES, MOST_SAVED = 8 * 2**30, 256
CHECKPOINTS_BEFORE_END = (516, 4)


class Held(NamedTuple):
    request: int
    tokens: int
    """Of its prompt and its reply."""


@dataclass(frozen=True)
class Slots(Rules):
    limit: str = "one earlier prompt at a time"
    host_tokens: float = math.inf
    always_caches: bool = False

    def matches(self, tree: PrefixTree, calls: Sequence[Call]) -> Iterator[int]:
        """Calls come one at a time. Idle slots are emptied, so one is in use, unless calls name theirs."""
        slots: dict[object, Held] = {}
        hosts = defaultdict[object, deque[Held]](lambda: deque(maxlen=MOST_SAVED))
        for call in calls:
            shared, length = tree.shared_with(call.number), tree.lengths[call.number]
            slot, saved = (call.request.model, str(call.setting("id_slot") or 0)), hosts[call.request.model]
            held = slots.get(slot)
            match = shared(held.request) if held else 0
            if not held or match <= LEAST_SIMILAR * length or match < LEAST_KEPT * held.tokens:
                is_own = match > LEAST_SIMILAR * length or call.setting("id_slot") not in (None, -1)
                saved.extend([held] if held else [])
                while sum(one.tokens for one in saved) > self.host_tokens:
                    saved.popleft()
                match = _load(saved, shared, *((match, match / held.tokens) if held and is_own else (0, -1)))
            is_off = call.setting("cache_prompt") == 0 and not self.always_caches
            yield 0 if is_off else min(match, length - 1)
            slots[slot] = Held(call.number, length + max(0, (call.request.output_tokens or 0) - 1))

    def remedies(self, tree: PrefixTree, calls: Sequence[Call]) -> Iterator[Remedy]:
        summary, advice = "Requests turn the cache off with cache_prompt", 'send "cache_prompt": true'
        yield Remedy("cache_prompt_off", summary, advice, replace(self, always_caches=True))


def _load(saved: deque[Held], shared: Callable[[int], int], match: int, kept: float) -> int:
    """A saved prompt replaces the slot's if more of it matches, both in tokens and as a share."""
    best = None
    for one in saved:
        share = (own := shared(one.request)) / one.tokens
        if own > match and share > kept and share >= LEAST_LOADED:
            best, match, kept = one, own, share
    if best:
        saved.remove(best)
    return match


def rules(caches: Sequence[LayerCache]) -> Rules:
    window = max((cache.window for cache in caches if isinstance(cache, WindowCache)), default=0)
    has_state, numbers = any(one.state_bytes for one in caches), sum(one.numbers_per_token for one in caches)
    return Slots(
        "llama_cpp",
        checkpoints=_before_end if window or has_state else None,
        window=0 if has_state else window,
        host_tokens=HOST_BYTES / (2 * numbers) if numbers else math.inf,
    )


def _before_end(length: int, match: int) -> list[int]:
    return [length - back for back in CHECKPOINTS_BEFORE_END]
