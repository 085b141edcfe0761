"""Hits that a cache loses if it forgets what has not been used for a while."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sglang_repro.traffic.layout.prefix_tree import PrefixTree
from sglang_repro.traffic.miss_causes.near_duplicates import LEAST_RUN


class Expired(NamedTuple):
    tokens: int
    requests: int
    worst: int
    """The request that lost most."""
    position: int
    wait_s: float


def expired(
    tree: PrefixTree,
    starts: Sequence[float],
    ends: Sequence[float],
    logged_hits: Sequence[float],
    ttl_s: float,
) -> Expired:
    """`logged_hits` has each request's hit rate by the log, or NaN. A wait that it outlived is free."""
    tokens, requests, worst = 0, 0, (0, 0, 0, 0.0)
    for request, hit in enumerate(tree.hits):
        depth, fresh, wait = 0, 0, math.nan
        for branch in tree.path(request):
            depth += len(branch.tokens)
            # Walking the requests again, a branch's last user is a later one until its first has come.
            if branch.last_user < request and math.isnan(wait):
                if (idle := starts[request] - ends[branch.last_user]) > ttl_s:
                    wait = idle
                else:
                    fresh = depth
            branch.last_user = request
        if hit - fresh >= LEAST_RUN and not logged_hits[request] * depth > (fresh + hit) / 2:
            tokens, requests = tokens + hit - fresh, requests + 1
            worst = max(worst, (hit - fresh, request, fresh, wait))
    return Expired(tokens, requests, *worst[1:])
