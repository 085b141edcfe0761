"""The hit rate of a cache of a given size that knows the future (Belady's rule), on calls in their order.

It evicts the token whose next use is furthest off, and the deepest among equals, so it takes only leaves.
No eviction policy can beat it on calls that come one at a time.
"""

import heapq
from collections.abc import Sequence

from sglang_repro.traffic.optimal import Use


def offline_cached_tokens(uses: Sequence[Use], capacity: int) -> int:
    names: dict[tuple[int, int], int] = {}
    paths = []
    for use in uses:
        name = -1
        paths.append([name := names.setdefault((name, token), len(names)) for token in use.computed])

    upcoming = [len(uses)] * len(names)
    next_uses = []
    for number in reversed(range(len(uses))):
        next_uses.append([upcoming[name] for name in paths[number]])
        for name in paths[number][: uses[number].reusable]:
            upcoming[name] = number

    held: dict[int, int] = {}
    furthest: list[tuple[int, int]] = []
    cached = 0
    for use, path, later in zip(uses, paths, reversed(next_uses), strict=True):
        cached += sum(name in held for name in path[: use.reusable])
        for name in path:
            held.pop(name, None)
        while held and len(held) + len(path) > capacity:
            when, name = (-part for part in heapq.heappop(furthest))
            if held.get(name) == when:
                del held[name]
        for name, when in zip(path, later, strict=True):
            held[name] = when
            heapq.heappush(furthest, (-when, -name))  # A child is named after its parent, so higher.
    return cached
