"""All of a trace's prompts as one radix tree, which stores each distinct token once."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.integer[Any]]


@dataclass(slots=True, eq=False)
class Branch:
    tokens: Tokens
    parent: Branch | None
    end: int
    """The length of the prefix that it ends."""
    last_user: int
    requests: int = 1
    children: dict[int, Branch] = field(default_factory=dict)


def shared_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    if not length:
        return 0
    first = int((differs := a[:length] != b[:length]).argmax())
    return first if differs[first] else length


class PrefixTree:
    def __init__(self, copies: bool = True) -> None:
        """Without `copies`, it keeps views of the arrays that it is given."""
        self._copies = copies
        self.roots: dict[Hashable, Branch] = {}
        """One for each cache."""
        self.caches: list[Hashable] = []
        self.prompt_tokens = self.cached_tokens = 0
        self._ends: list[Branch] = []
        self.output_lengths: list[int] = []
        self.lengths, self.hits = array("q"), array("q")
        """For each request: its prompt's tokens, and how many of them are cached."""

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, request: int) -> Tokens:
        return np.concatenate([branch.tokens for branch in self.path(request)])

    def path(self, request: int) -> list[Branch]:
        branches, branch = [], self._ends[request]
        while branch.parent is not None:
            branches.append(branch)
            branch = branch.parent
        return branches[::-1]

    def shared_with(self, request: int) -> Callable[[int], int]:
        """For any other request, the length of what both start with."""
        own = set(self.path(request))

        def shared(other: int) -> int:
            branch = self._ends[other]
            while branch not in own and branch.parent:
                branch = branch.parent
            return branch.end

        return shared

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    def add(self, tokens: Tokens, outputs: int = 0, cache: Hashable = None) -> list[tuple[int, int]]:
        """The last `outputs` of the tokens are reusable, but no part of the prompt.

        Returns the match in runs: where each ends, and the request that last used it.
        """
        if cache not in self.roots:
            self.roots[cache] = Branch(np.zeros(0, np.int32), None, end=0, last_user=-1, requests=0)
        number, branch, depth = len(self), self.roots[cache], 0
        runs: dict[int, int] = {}
        branch.requests += 1
        while depth < len(tokens) and (child := branch.children.get(int(tokens[depth]))):
            shared = shared_length(child.tokens, tokens[depth:])
            branch = child if shared == len(child.tokens) else _split(child, shared)
            depth += shared
            runs[branch.last_user] = depth
            branch.last_user, branch.requests = number, branch.requests + 1
        if depth < len(tokens):
            rest = tokens[depth:].copy() if self._copies else tokens[depth:]
            leaf = branch.children[int(tokens[depth])] = Branch(rest, branch, len(tokens), number)
            branch = leaf
        self._ends.append(branch)
        self.output_lengths.append(outputs)
        self.caches.append(cache)
        self.lengths.append(len(tokens) - outputs)
        self.prompt_tokens += self.lengths[-1]
        self.hits.append(min(depth, len(tokens) - outputs - 1))  # The last token's logits are needed.
        self.cached_tokens += self.hits[-1]
        return [(end, user) for user, end in runs.items()]


def _split(lower: Branch, length: int) -> Branch:
    assert lower.parent is not None
    upper = Branch(
        lower.tokens[:length], lower.parent, lower.parent.end + length, lower.last_user, lower.requests
    )
    lower.parent.children[int(lower.tokens[0])] = upper
    lower.tokens, lower.parent = lower.tokens[length:], upper
    upper.children[int(lower.tokens[0])] = lower
    return upper
