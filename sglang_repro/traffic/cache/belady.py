"""The hit rate of a cache of a given size that knows the future (Belady's rule), on calls in their order.

It evicts the token whose next use is furthest off, and the deepest among equals, so it takes only leaves.
No eviction policy can beat it on calls that come one at a time.
"""

import heapq
from collections.abc import Sequence
from itertools import count

from sglang_repro.traffic.cache.optimal import Use, as_tokens
from sglang_repro.traffic.layout.prefix_tree import Branch, PrefixTree


def offline_cached_tokens(uses: Sequence[Use], capacity: int) -> int:
    # In the tree of all calls, the tokens of a branch are always wanted together.
    tree = PrefixTree(copies=False)
    for use in uses:
        tree.add(tokens := as_tokens(use.computed))
        tree.add(tokens[: use.reusable])

    upcoming: dict[Branch, int] = {}
    next_uses = []
    for number in reversed(range(len(uses))):
        next_uses.append([upcoming.get(branch, len(uses)) for branch in tree.path(2 * number)])
        upcoming |= dict.fromkeys(tree.path(2 * number + 1), number)

    held: dict[Branch, int] = {}
    stamps: dict[Branch, int] = {}
    furthest: list[tuple[int, int, Branch]] = []
    cached, total, clock = 0, 0, count()
    for number, (use, later) in enumerate(zip(uses, reversed(next_uses), strict=True)):
        path = tree.path(2 * number)
        cached += sum(held.get(branch, 0) for branch in tree.path(2 * number + 1))
        total -= sum(held.pop(branch, 0) for branch in path)
        while total and (excess := total + len(use.computed) - capacity) > 0:
            _, stamp, branch = furthest[0]
            if stamps[branch] == stamp and held.get(branch):
                taken = min(excess, held[branch])
                held[branch], total = held[branch] - taken, total - taken
            else:
                heapq.heappop(furthest)
        for branch, when in zip(path, later, strict=True):
            held[branch], stamps[branch] = len(branch.tokens), -next(clock)  # A child comes after its parent.
            heapq.heappush(furthest, (-when, stamps[branch], branch))
        total += len(use.computed)
    return cached
