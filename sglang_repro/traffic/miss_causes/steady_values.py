"""Timestamps and ids before shared text that this log never saw change, as when a test renders it at once."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from sglang_repro.traffic.layout.prefix_tree import Branch, PrefixTree, Tokens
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
    locate: Callable[[], tuple[Example, int]]
    """Gives its place, and the hits after it, which are lost if it differs in each request. It is slow."""


def steady_values(
    tree: PrefixTree, firsts: Sequence[int], decode: Callable[[Tokens], str]
) -> Iterator[SteadyValue]:
    """Searches the text that conversations share. `firsts` has each conversation's first request."""

    def locate(request: int, path: list[Branch], span: tuple[int, int]) -> tuple[Example, int]:
        tokens = tree[request][: path[-1].end]
        begin, end = (
            bisect_right(range(len(tokens)), character, key=lambda at: len(decode(tokens[: at + 1])))
            for character in span
        )
        hidden = sum((one.requests - 1) * min(len(one.tokens), max(0, one.end - end)) for one in path)
        return Example(request, begin, excerpt(tokens, begin, end, decode)), hidden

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
        limit = len(decode(tokens[: 1 - LEAST_AFTER]))
        for kind, pattern in _PATTERNS.items():
            for found in re.finditer(pattern, text, re.IGNORECASE | re.MULTILINE):
                if found.end(group := found.lastindex or 0) < limit:
                    yield SteadyValue(kind, found[group], partial(locate, request, path, found.span(group)))
