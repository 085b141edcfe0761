"""How soon cached text of each kind comes back, and so what it is worth keeping at each age."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import partial
from math import log2

import numpy as np
from numpy.typing import NDArray

Kind = tuple[Hashable, ...]
"""From coarse to fine. A kind with little evidence behaves like the coarser one that it is a part of."""
Row = NDArray[np.float64]

BINS, BINS_PER_DOUBLING = 48, 2
WIDTHS = np.diff(2 ** (np.arange(BINS + 1) / BINS_PER_DOUBLING))
PRIOR_RETURNS = 4
"""It takes about this many returns to outweigh the coarser kind."""


def _bin(age: int) -> int:
    return min(int(BINS_PER_DOUBLING * log2(age + 1)), BINS - 1)


class LifeTable:
    def __init__(self) -> None:
        # For each kind, by age: how much came back, and how much was watched no further, come back or not.
        self._counts: defaultdict[Kind, Row] = defaultdict(partial(np.zeros, (2, BINS)))
        self._worth: dict[Kind, list[float]] = {}
        self._halvings = 0.0

    def note(self, kind: Kind, age: int, share: float, *, is_reuse: bool) -> None:
        self._counts[kind][not is_reuse :, _bin(age)] += share

    def forget(self, halvings: float) -> None:
        self._halvings += halvings

    def worth(self, kind: Kind, age: int) -> float:
        while kind and kind not in self._worth:
            kind = kind[:-1]
        return self._worth[kind][_bin(age)] if self._worth else 0.0

    def fit(self, still_away: Iterable[tuple[Kind, int, float]]) -> None:
        """What has not come back yet counts for as long as it has been watched, as in survival analysis."""
        for row in self._counts.values():
            row *= 0.5**self._halvings
        self._halvings = 0.0
        counts = defaultdict(
            partial(np.zeros, (2, BINS)), {kind: row.copy() for kind, row in self._counts.items()}
        )
        for kind, age, share in still_away:
            counts[kind][1, _bin(age)] += share
        for kind, row in list(counts.items()):
            for length in range(len(kind)):
                counts[kind[:length]] += row
        hazards: dict[Kind, Row] = {}
        for kind in sorted(counts, key=len):
            # Equal odds in each bin are odds that fall with age. So without evidence this is LRU.
            hazards[kind] = _hazard(counts[kind], hazards[kind[:-1]] if kind else np.full(BINS, 1 / BINS))
        if hazards:
            self._worth = dict(zip(hazards, _index(np.array(list(hazards.values()))).tolist(), strict=True))


def _hazard(counts: Row, coarser: Row) -> Row:
    """The rate of return in each bin: the coarser kind's, scaled to this one's, then bent to its evidence."""
    returns, ends = counts
    watched = np.cumsum(ends[::-1])[::-1] - ends / 2
    prior = coarser * (returns.sum() + PRIOR_RETURNS) / (watched @ coarser + PRIOR_RETURNS)
    hazard: Row = (returns + PRIOR_RETURNS) / (watched + PRIOR_RETURNS / prior)
    return hazard


def _index(hazards: Row) -> Row:
    """Hits for each unit of time in the cache, if it is kept for the best length of time: Gittins's index."""
    stays = np.exp(-hazards)
    hits, time = np.zeros_like(hazards), np.zeros_like(hazards)
    best, alive = np.zeros_like(hazards), np.ones_like(hazards)
    for ahead in range(BINS):  # Column a holds what is kept from bin a to bin a + ahead.
        now = np.s_[:, : BINS - ahead]
        stay = stays[:, ahead:]
        hits[now] += alive[now] * (1 - stay)
        time[now] += alive[now] * (1 + stay) / 2 * WIDTHS[ahead:]
        alive[now] *= stay
        best = np.maximum(best, hits / time)
    return best
