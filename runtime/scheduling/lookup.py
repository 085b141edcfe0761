"""Guesses how a sequence goes on, from where its text has been seen before."""

from array import array
from itertools import takewhile

from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.scheduling.sequence import TokenSequence

# For a match of this many tokens, how many to guess: a longer one is likelier to go on.
GUESSES = {8: 16, 4: 5, 2: 3, 1: 1}
# After this many drafts in a row have failed at once, each failure doubles a pause, up to this many steps.
FREE_FAILURES, LONGEST_PAUSE = 2, 16
# A match this long is tried even in a pause.
SURE_MATCH = 4


class Lookup:
    def __init__(self, sequence: TokenSequence, index: PrefixIndex) -> None:
        self._sequence, self._index = sequence, index
        self._text = array("q")
        self._failures = self._pause = 0

    def guess(self, most: int) -> list[int]:
        """What followed the whole text in the cache, or else what followed its end earlier in it."""
        sequence, self._pause = self._sequence, max(self._pause - 1, 0)
        assert sequence.node is not None
        is_hopeless = self._pause and self._failures > 2 * LONGEST_PAUSE.bit_length()
        if most < 1 or is_hopeless:
            return []
        seen = [] if self._pause else self._index.continuation(sequence.node, sequence.tokens, most)
        tokens = seen or self._repetition(most, SURE_MATCH if self._pause else 1)
        return list(takewhile(lambda token: token >= 0, tokens))  # Not the keys of an image.

    def note(self, accepted: int) -> None:
        self._failures = 0 if accepted else self._failures + 1
        self._pause = (
            min(2 ** (self._failures - FREE_FAILURES), LONGEST_PAUSE) if self._failures > FREE_FAILURES else 0
        )

    def _repetition(self, most: int, shortest: int) -> list[int]:
        """As bytes, a search takes microseconds. Tokens that were rewritten since cost at worst a guess."""
        tokens, width = self._sequence.tokens, self._text.itemsize
        self._text[len(tokens) :] = array("q", tokens[len(self._text) :])
        text = self._text.tobytes()
        for length, count in GUESSES.items():
            at = text.rfind(text[-length * width :], 0, len(text) - width) if length >= shortest else -1
            if at >= 0 and at % width == 0:
                return tokens[at // width + length :][: min(count, most)]
        return []
