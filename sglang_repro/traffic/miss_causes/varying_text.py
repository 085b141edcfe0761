"""Names what varies at the place where two similar prompts part."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from sglang_repro.traffic.layout.prefix_tree import PrefixTree, Tokens, shared_length
from sglang_repro.traffic.miss_causes import fixes
from sglang_repro.traffic.miss_causes.cause import CONTEXT, Example, TokenCause, excerpt
from sglang_repro.traffic.miss_causes.near_duplicates import Difference, Similarity
from sglang_repro.traffic.read.messages import THINKING

# Pairs are diagnosed on a sample. A fix is then made on the whole trace.
SAMPLE, MOST_ANCHORS, ANCHOR = 400, 64, 8

WHAT_VARIES = {
    "timestamp": "A timestamp",
    "id": "An id",
    "reordered_tools": "The order of the tools",
    "reordered_json_keys": "The order of JSON keys",
    "reordered_text": "The order of some text",
    "rewritten_history": "A rewritten history",
    "sliding_window": "A sliding window that drops text",
    "stripped_reasoning": "Reasoning that is stripped",
    "varying_text": "Text that differs",
}
HISTORIES = ("rewritten_history", "sliding_window", "stripped_reasoning")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_TIME = re.compile(
    rf"\d\d?:\d\d|\b\d{{4}}[-/.]\d\d?[-/.]\d\d?(?![\da-f-])|\b\d\d?[-/.]\d\d?[-/.]\d{{4}}\b"
    rf"|\b{_MONTH} \d\d?\b|\b\d\d? {_MONTH}\b|(?<![\w-])1\d{{9}}(?:\d{{3}}|\.\d+)?(?![\w-])"
)
_ID = re.compile(r"\d|[a-z][A-Z][a-z]*[A-Z]|[0-9a-f]{8}")
_TOOL = re.compile(r'"(?:function|parameters|input_schema)"\s*:')
_NAME, _KEY = re.compile(r'"name"\s*:\s*"([^"]*)"'), re.compile(r"""["']\s*:""")


class Pair(NamedTuple):
    request: int
    own: Tokens
    partner: Tokens
    found: Difference
    begin: int
    """Where the word or the date starts in which they part."""


class VaryingText:
    def __init__(self, similarity: Similarity, decode: Callable[[Tokens], str]) -> None:
        self._similarity, self._decode = similarity, decode

    def causes(self, tree: PrefixTree, least_tokens: float) -> Iterator[list[TokenCause]]:
        """For each place that may cost that much, the likeliest first, the ways to fix it."""
        partners = self._similarity.partners(tree)
        step = -(-len(partners) // SAMPLE) or 1
        pairs = []
        for request in list(partners)[::step]:
            own, partner = tree[request], tree[partners[request]]
            if found := self._similarity.difference(own, partner):
                pairs.append(Pair(request, own, partner, found, self._start_of_value(own, found.begin)))
        for kind, group in sorted(self._grouped(pairs), key=lambda one: -_hidden_tokens(one[1])):
            if 2 * step * _hidden_tokens(group) >= least_tokens:
                yield self._causes(kind, group)

    def _start_of_value(self, tokens: Tokens, at: int) -> int:
        before = [self._decode(tokens[index : index + 1]) for index in range(max(0, at - 32), at)]
        value = re.search(r"(?:[\w:./+-]*\d[\w:./+-]*,? ?)*\w*\Z", "".join(before)[-48:])
        length = len(value[0]) if value else 0
        while length > 0:
            at, length = at - 1, length - len(before.pop())
        return at

    def _grouped(self, found: list[Pair]) -> list[tuple[str, list[Pair]]]:
        """Groups the pairs that part at the same place: they start alike, and their differences touch."""
        groups: list[list[Pair]] = []
        histories = []
        for pair in sorted(found, key=lambda pair: pair.begin):
            if self._kind(pair) in HISTORIES:
                histories.append(pair)
                continue
            for pairs in groups:
                first, reach = pairs[0], max(other.found.end for other in pairs) + CONTEXT
                if shared_length(first.own, pair.own) >= first.begin and pair.begin <= reach:
                    pairs.append(pair)
                    break
            else:
                groups.append([pair])
        return [
            (Counter(map(self._kind, one)).most_common(1)[0][0], one) for one in [*groups, histories] if one
        ]

    def _kind(self, pair: Pair) -> str:
        found = pair.found
        own = self._decode(pair.own[pair.begin : found.end])
        other = self._decode(pair.partner[pair.begin : found.partner_end])
        if found.is_reordered and len(own) > 30:
            around = slice(max(0, found.begin - 32), found.end + 8)
            text, others = self._decode(pair.own[around]), self._decode(pair.partner[around])
            names, other_names = _NAME.findall(text), _NAME.findall(others)
            if _TOOL.search(text) and names != other_names and sorted(names) == sorted(other_names):
                return "reordered_tools"
            return "reordered_json_keys" if _KEY.search(text) else "reordered_text"
        rest = re.match(r"[\w:./+-]*", self._decode(pair.own[found.end : found.end + 32]))
        value = own + (rest[0] if rest else "")
        if own and other and len(value.split()) <= 10:
            if _TIME.search(value):
                return "timestamp"
            if len(value.split()) <= 4 and _ID.search(value):
                return "id"
        if fixes.continues(pair.own, pair.partner, found.end, found.partner_end, found.run):
            gone = self._decode(pair.partner[max(0, pair.begin - 4) : found.partner_end + 4])
            if len(THINKING.sub("", gone)) < min(len(gone), len(own) + 80):
                return "stripped_reasoning"
            return "sliding_window" if found.end == found.begin else "rewritten_history"
        return "varying_text"

    def _causes(self, kind: str, pairs: list[Pair]) -> list[TokenCause]:
        ways: dict[str, Callable[[PrefixTree], fixes.Fix]] = {}
        if kind in HISTORIES:
            advice = "leave earlier turns as they were, and put what changed at the end"
            ways[advice] = lambda tree: fixes.AppendOnly(tree, self._similarity).apply
        else:
            span = _span_of(pairs)
            ways["move it to the end of the prompt"] = lambda _: span.move_to_end
        if kind.startswith("reordered"):
            ways["always write them in the same order"] = lambda _: fixes.KeepOneOrder(self._similarity).apply
        pair = next(pair for pair in pairs if self._kind(pair) == kind)
        example = Example(
            pair.request, pairs[0].begin, excerpt(pair.own, pair.begin, pair.found.end, self._decode)
        )
        summary = f"{WHAT_VARIES[kind]} at token {example.position} hides the shared text after it"
        apply = partial(fixes.apply_fix, self._similarity.is_text)
        return [TokenCause(kind, summary, way, partial(apply, fix), example) for way, fix in ways.items()]


def _hidden_tokens(pairs: list[Pair]) -> int:
    return sum(pair.found.run + pair.found.end - pair.begin for pair in pairs)


def _span_of(pairs: list[Pair]) -> fixes.VaryingSpan:
    """Takes the anchors one by one, each time the one with which most pairs agree furthest after it."""
    opening = pairs[0].own[: pairs[0].begin]
    ends = Counter(pair.own[pair.found.end :][:ANCHOR].tobytes() for pair in pairs)
    candidates = [np.frombuffer(text, opening.dtype) for text, _ in ends.most_common(MOST_ANCHORS)]

    def agreement(anchor: Tokens, pair: Pair) -> int:
        own, other = map(fixes.VaryingSpan(opening, [anchor]).end_in, (pair.own, pair.partner))
        is_past = own is not None and other is not None and own >= pair.found.end
        return shared_length(pair.own[own:], pair.partner[other:]) if is_past else 0

    anchors: list[Tokens] = []
    scores = [[agreement(anchor, pair) for pair in pairs] for anchor in candidates]
    while any(map(any, scores)):
        best = max(range(len(scores)), key=lambda at: (sum(map(bool, scores[at])), sum(scores[at])))
        anchors.append(candidates[best])
        scores = [
            [score for score, taken in zip(row, scores[best], strict=True) if not taken] for row in scores
        ]
    return fixes.VaryingSpan(opening, anchors)
