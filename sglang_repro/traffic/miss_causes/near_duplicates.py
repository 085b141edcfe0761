"""Finds prompts that are alike after the point where they part, and what lies between."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sglang_repro.traffic.layout.prefix_tree import PrefixTree, Tokens, shared_length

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


class HashTable:
    """The last request that had each hash. It has a fixed size, and forgets old ones."""

    def __init__(self) -> None:
        self._checks, self._requests = np.zeros(TABLE_SIZE, np.uint32), np.zeros(TABLE_SIZE, np.int32)

    def find(self, hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """The request for each hash, or -1."""
        places = hashes.view(np.int64) & (TABLE_SIZE - 1)
        return np.where(self._checks[places] == hashes >> 32, self._requests[places], -1)

    def note(self, hashes: NDArray[np.uint64], request: int) -> None:
        places = hashes.view(np.int64) & (TABLE_SIZE - 1)
        self._checks[places], self._requests[places] = hashes >> 32, request


class Similarity:
    def __init__(self, vocabulary: Sequence[str], is_text: Sequence[int]) -> None:
        """A token's hash is the sum of its characters', so a sum over tokens tells which characters they
        have, in whatever order and however they were tokenised.
        """
        table = np.random.default_rng(0).integers(0, 2**64, 2**16, np.uint64)
        characters = np.frombuffer("".join(["\0", *vocabulary]).encode("utf-32-le"), np.uint32)
        ends = np.cumsum([0, *map(len, vocabulary)])
        self._hashes: NDArray[np.uint64] = np.diff(table[characters % 2**16].cumsum()[ends])
        self.is_text = is_text

    def partners(self, tree: PrefixTree) -> dict[int, int]:
        """For each request, the recent one that had most of the text which it missed the cache on."""
        table, partners = HashTable(), {}
        for request, (hit, outputs) in enumerate(zip(tree.hits, tree.output_lengths, strict=True)):
            if not self.is_text[request] or len(missed := tree[request][hit : -outputs or None]) < LEAST_RUN:
                continue
            windows = self._windows(missed)
            windows = windows[(windows >> 40) % ONE_WINDOW_IN == 0]
            earlier = table.find(windows)
            table.note(windows, request)
            if len(votes := earlier[earlier >= 0].tolist()) > 1:
                partners[request] = max((n, other) for other, n in Counter(votes).items())[1]
        return partners

    def sums(self, tokens: Tokens) -> NDArray[np.uint64]:
        """The hash of each prefix."""
        return self._hashes[tokens].cumsum()

    def difference(self, own: Tokens, partner: Tokens) -> Difference | None:
        begin = shared_length(own, partner)
        x, y = (tokens[begin : begin + LONGEST_COMPARED] for tokens in (own, partner))
        reordered = self._reordering(x, y)
        found = reordered or self._next_run(x, y)
        return found and Difference(begin, begin + found[0], begin + found[1], found[2], bool(reordered))

    def _reordering(self, x: Tokens, y: Tokens) -> tuple[int, int, int] | None:
        """The furthest point up to which both have the same characters."""
        _, in_x, in_y = np.intersect1d(self.sums(x), self.sums(y), return_indices=True)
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
        sums = self.sums(tokens)
        return np.asarray(sums[WINDOW:] - sums[:-WINDOW])
