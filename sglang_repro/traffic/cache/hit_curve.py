"""The hit rate at every cache size at once, for requests in the log's order and LRU eviction.

A page hits if the cache is larger than its stack distance: the number of pages used since it last was.
"""

from array import array
from collections.abc import Sequence

import numpy as np


class HitCurve:
    def __init__(self, page_tokens: int) -> None:
        self.page_tokens = page_tokens
        self.pages = 0
        """The number of distinct pages. A cache of this size evicts nothing."""
        # A Fenwick tree over the requests, of the pages that each was the last to use.
        self._owned = array("q", [0, 0])
        self._distances, self._lengths = array("q"), array("q")

    def add(self, request: int, tokens: int, reusable: int, runs: Sequence[tuple[int, int]]) -> None:
        """`runs` is what `PrefixTree.add` gave. A page's last use is its last token's."""
        if request + 1 == len(self._owned):  # It doubles, and the new last entry sums all.
            self._owned.extend([0] * (request - 1) + [self.pages])
        size, begin, taken = self.page_tokens, 0, []
        for end, user in runs:
            if (hits := min(end, reusable) // size - begin // size) > 0:
                self._distances.append(self.pages - self._owned_up_to(user))
                self._lengths.append(hits)
            taken.append((user, end // size - begin // size))
            begin = end
        for user, pages in taken:
            self._change(user, -pages)
        self._change(request, tokens // size)

    def cached_tokens(self, cache_tokens: int) -> int:
        room = cache_tokens // self.page_tokens - np.array(self._distances)
        return int(np.clip(room, 0, np.array(self._lengths)).sum()) * self.page_tokens

    def _change(self, request: int, pages: int) -> None:
        self.pages += pages
        index, owned, end = request + 1, self._owned, len(self._owned) * bool(pages)
        while index < end:
            owned[index] += pages
            index += index & -index

    def _owned_up_to(self, request: int) -> int:
        total, index = 0, request + 1
        while index:
            total += self._owned[index]
            index &= index - 1
        return total
