"""Timestamps and ids before shared text that this log never saw change, as when a test renders it at once."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sglang_repro.traffic.layout.prefix_tree import PrefixTree, Tokens
from sglang_repro.traffic.miss_causes.cause import Example, excerpt

# The share of conversations that must have the text, and the shared tokens that must follow a value.
LEAST_SHARE, LEAST_AFTER = 0.05, 12
# A bare date changes once a day, which costs little. A bare hour is more often when a shop opens.
_NOW = r"(?:\b(?:current|local|the) time|^time|\bit is|\bit's|\bnow|\btoday is)\b[^\n.]{0,48}?"
_AT_THE_TOP = r"\A(?:[^.]{0,64}\n)?\W?"
_PATTERNS = {
    "timestamp": r"(\b\d{4}(?:-\d\d-\d\d)?[T, ]+(?:at )?\d\d?:\d\d(?::\d\d(?:\.\d+)?)?|\b\d\d?:\d\d:\d\d)"
    rf"|(?:{_NOW}|{_AT_THE_TOP})(?<![\w:])(?<!\d{{4}}-\d\d-\d\d )(\d\d?:\d\d)(?![\d:])"
    r"|(?<![\w.-])(1[6-9]\d{8}(?:\d{3}|\.\d+)?)(?![\w-])",
    "id": r"\b([\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?=[a-f]*\d)(?=\d*[a-f])[\da-f]{16,})\b"
    r"|\b(?:req(?:uest)?|sess(?:ion)?|trace|correlation)(?:[ _-]?id)?[\W_]{1,4}((?=[\w-]*\d)[\w-]{8,})",
}


class SteadyValue(NamedTuple):
    kind: str
    value: str
    example: Example
    tokens_at_risk: int
    """The hits after it, which are lost if it differs in each request."""


def steady_values(
    tree: PrefixTree, firsts: Sequence[int], decode: Callable[[Tokens], str]
) -> Iterator[SteadyValue]:
    """Searches the text that conversations share. `firsts` has each conversation's first request."""
    users = Counter(branch for request in firsts for branch in tree.path(request))
    least = max(min(2, len(firsts)), LEAST_SHARE * len(firsts))
    shared = {branch for branch, count in users.items() if count >= least and branch.requests > 1}
    leaves = {branch for branch in shared if shared.isdisjoint(branch.children.values())}
    for request in firsts:
        path = [branch for branch in tree.path(request) if branch in shared]
        if not path or path[-1] not in leaves:
            continue
        leaves.remove(path[-1])
        text = decode(tokens := tree[request][: path[-1].end])
        for kind, pattern in _PATTERNS.items():
            for found in re.finditer(pattern, text, re.IGNORECASE | re.MULTILINE):
                group = found.lastindex or 0
                begin, end = (_token_at(at, tokens, decode) for at in found.span(group))
                if len(tokens) - end >= LEAST_AFTER:
                    hidden = [
                        (one.requests - 1) * min(len(one.tokens), max(0, one.end - end)) for one in path
                    ]
                    example = Example(request, begin, excerpt(tokens, begin, end, decode))
                    yield SteadyValue(kind, found[group], example, sum(hidden))


def _token_at(character: int, tokens: Tokens, decode: Callable[[Tokens], str]) -> int:
    return bisect_right(range(len(tokens)), character, key=lambda at: len(decode(tokens[: at + 1])))
