"""Finds prompts that are alike after the point where they part, and what lies between."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_repro.traffic.prefix_tree import Tokens, shared_length

WINDOW = 12
# Shared text counts from this many tokens on. A chat template's own are fewer.
LEAST_RUN = 32
LEAST_REORDERED, LONGEST_COMPARED, MOST_TRIES = 6, 16_384, 64
TABLE_SIZE, ONE_WINDOW_IN = 2**22, 8


class Difference(NamedTuple):
    """Two prompts part at `begin`, and agree again for `run` tokens from `end` and `partner_end`."""

    begin: int
    end: int
    partner_end: int
    run: int
    is_reordered: bool


class Likeness:
    def __init__(self, vocabulary: Sequence[str]) -> None:
        """A token's hash is the sum of its characters', so a sum over tokens tells which characters they
        have, in whatever order and however they were tokenised.
        """
        table = np.random.default_rng(0).integers(0, 2**64, 2**16, np.uint64).tolist()
        sums = [sum(table[ord(character) % 2**16] for character in text) % 2**64 for text in vocabulary]
        self._hashes = np.array(sums, np.uint64)
        self._seen, self._seen_in = np.zeros(TABLE_SIZE, np.uint64), np.zeros(TABLE_SIZE, np.int32)

    def partner(self, request: int, missed: Tokens) -> int | None:
        """The recent request that had most of the text which this one missed the cache on."""
        windows = self._windows(missed)
        windows = windows[(windows >> 40) % ONE_WINDOW_IN == 0]
        places = (windows % TABLE_SIZE).astype(np.intp)
        earlier = self._seen_in[places[self._seen[places] == windows]]
        self._seen[places], self._seen_in[places] = windows, request
        if len(earlier) < 2:
            return None
        requests, votes = np.unique(earlier, return_counts=True)
        return int(requests[::-1][votes[::-1].argmax()])

    def difference(self, own: Tokens, partner: Tokens) -> Difference | None:
        begin = shared_length(own, partner)
        x, y = (tokens[begin : begin + LONGEST_COMPARED] for tokens in (own, partner))
        reordered = self._reordering(x, y)
        found = reordered or self._next_run(x, y)
        return found and Difference(begin, begin + found[0], begin + found[1], found[2], bool(reordered))

    def _reordering(self, x: Tokens, y: Tokens) -> tuple[int, int, int] | None:
        """The furthest point up to which both have the same characters."""
        _, in_x, in_y = np.intersect1d(
            self._hashes[x].cumsum(), self._hashes[y].cumsum(), return_indices=True
        )
        if not len(in_x):
            return None
        end, partner_end = (int(places[in_x.argmax()]) + 1 for places in (in_x, in_y))
        run = shared_length(x[:end][::-1], y[:partner_end][::-1])
        return (end - run, partner_end - run, run) if end - run >= LEAST_REORDERED else None

    def _next_run(self, x: Tokens, y: Tokens) -> tuple[int, int, int] | None:
        _, in_x, in_y = np.intersect1d(self._windows(x), self._windows(y), return_indices=True)
        for index in in_x.argsort()[:MOST_TRIES]:
            at, partner_at = int(in_x[index]), int(in_y[index])
            back = shared_length(x[:at][::-1], y[:partner_at][::-1])
            if (run := back + shared_length(x[at:], y[partner_at:])) >= LEAST_RUN:
                return at - back, partner_at - back, run
        return None

    def _windows(self, tokens: Tokens) -> NDArray[np.uint64]:
        sums = self._hashes[tokens].cumsum()
        return np.asarray(sums[WINDOW:] - sums[:-WINDOW])
