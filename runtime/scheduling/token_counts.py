"""What the penalties need to know of a sequence, kept up a token at a time so that no step reads them all."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class TokenCounts:
    prompt_length: int
    length: int = 0
    """How many tokens it has counted."""
    seen: bytearray = field(default_factory=bytearray)
    """A bit for each token of the prompt or the output, lowest first."""
    outputs: array[int] = field(default_factory=lambda: array("i"))
    """The distinct tokens of the output, in order of id."""
    counts: array[int] = field(default_factory=lambda: array("i"))
    """How often each of those occurs."""

    def extend(self, tokens: Sequence[int]) -> None:
        for position, token in enumerate(tokens, self.length):
            if token < 0:  # It stands for an image.
                continue
            if token // 8 >= len(self.seen):
                self.seen += bytes(token // 8 + 1 - len(self.seen))
            self.seen[token // 8] |= 1 << token % 8
            if position >= self.prompt_length:
                at = bisect_left(self.outputs, token)
                if token not in self.outputs[at : at + 1]:
                    self.outputs.insert(at, token)
                    self.counts.insert(at, 0)
                self.counts[at] += 1
        self.length += len(tokens)

    def plus(self, tokens: Sequence[int]) -> TokenCounts:
        copy = TokenCounts(self.prompt_length, self.length, self.seen[:], self.outputs[:], self.counts[:])
        copy.extend(tokens)
        return copy
