"""Names what varies where prompts that are otherwise alike part, and ranks it by the tokens that it costs."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sglang_repro.traffic.fixes import AppendOnly, Fix, KeepOneOrder, MoveToEnd, Site, continues, refill
from sglang_repro.traffic.likeness import Difference, Likeness
from sglang_repro.traffic.prefix_tree import PrefixTree, Tokens, shared_length

# Pairs are diagnosed on a sample. A fix is then made on the whole trace.
SAMPLE, MOST_SITES, MOST_ANCHORS, ANCHOR, CONTEXT = 400, 6, 64, 8, 8
# A finding costs this share of the prompt tokens, or else this many tokens in every request, on average.
LEAST_SHARE, LEAST_EACH = 0.01, 24
EXCERPT_CHARACTERS = 120

WHAT_VARIES = {
    "timestamp": "A timestamp",
    "id": "An id",
    "reordered_tools": "The order of the tools",
    "reordered_json_keys": "The order of JSON keys",
    "reordered_text": "The order of some text",
    "rewritten_history": "A rewritten history",
    "varying_text": "Text that differs",
}
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_TIME = re.compile(
    rf"\d\d?:\d\d|\b\d{{4}}[-/.]\d\d?[-/.]\d\d?(?![\da-f-])|\b\d\d?[-/.]\d\d?[-/.]\d{{4}}\b"
    rf"|\b{_MONTH} \d\d?\b|\b\d\d? {_MONTH}\b|(?<![\w-])1\d{{9}}(?:\d{{3}}|\.\d+)?(?![\w-])"
)
_ID = re.compile(r"\d|[a-z][A-Z][a-z]*[A-Z]|[0-9a-f]{8}")
_TOOL = re.compile(r'"(?:function|parameters|input_schema)"\s*:')
_NAME, _KEY = re.compile(r'"name"\s*:\s*"([^"]*)"'), re.compile(r"""["']\s*:""")


@dataclass(frozen=True)
class Finding:
    kind: str
    summary: str
    fix: str
    position: int
    """In tokens."""
    line: int
    """Of one request that has it."""
    requests: int
    tokens_lost: int
    hit_rate_if_fixed: float
    excerpt: str
    """That request's text there, with what varies between « and »."""


class Pair(NamedTuple):
    request: int
    own: Tokens
    partner: Tokens
    found: Difference
    begin: int
    """Where the word or the date starts in which they part."""


class Diagnosis:
    def __init__(
        self,
        tree: PrefixTree,
        partners: Mapping[int, int],
        likeness: Likeness,
        spelling: Sequence[str],
        decode: Callable[[list[int]], str],
    ) -> None:
        self._tree, self._partners, self._likeness, self._spelling = tree, partners, likeness, spelling
        self._decode: Callable[[Tokens], str] = lambda tokens: decode(tokens.tolist())

    def findings(self, lines: Sequence[int]) -> list[Finding]:
        sites = sorted(
            self._sites(), key=lambda site: -sum(p.found.run + p.found.end - p.begin for p in site[1])
        )
        found = [self._weigh(kind, pairs, lines) for kind, pairs in sites[:MOST_SITES]]
        least = min(LEAST_SHARE * self._tree.prompt_tokens, LEAST_EACH * len(self._tree))
        return sorted((one for one in found if one.tokens_lost >= least), key=lambda one: -one.tokens_lost)

    def _pairs(self) -> Iterator[Pair]:
        requests = list(self._partners)
        for request in requests[:: -(-len(requests) // SAMPLE) or 1]:
            own, partner = self._tree[request], self._tree[self._partners[request]]
            if found := self._likeness.difference(own, partner):
                yield Pair(request, own, partner, found, self._start_of_value(own, found.begin))

    def _start_of_value(self, tokens: Tokens, at: int) -> int:
        before = [self._decode(tokens[index : index + 1]) for index in range(max(0, at - 32), at)]
        value = re.search(r"(?:[\w:./+-]*\d[\w:./+-]*,? ?)*\w*\Z", "".join(before)[-48:])
        length = len(value[0]) if value else 0
        while length > 0:
            at, length = at - 1, length - len(before.pop())
        return at

    def _sites(self) -> list[tuple[str, list[Pair]]]:
        """Pairs are at one site if they open alike, and their differences touch."""
        sites: list[list[Pair]] = []
        histories = []
        for pair in sorted(self._pairs(), key=lambda pair: pair.begin):
            if self._kind(pair) == "rewritten_history":
                histories.append(pair)
                continue
            for pairs in sites:
                first, reach = pairs[0], max(other.found.end for other in pairs) + CONTEXT
                if shared_length(first.own, pair.own) >= first.begin and pair.begin <= reach:
                    pairs.append(pair)
                    break
            else:
                sites.append([pair])
        named = [(Counter(map(self._kind, pairs)).most_common(1)[0][0], pairs) for pairs in sites]
        return [site for site in [*named, ("rewritten_history", histories)] if site[1]]

    def _kind(self, pair: Pair) -> str:
        found = pair.found
        own, other = (
            self._decode(pair.own[pair.begin : found.end]),
            self._decode(pair.partner[pair.begin : found.partner_end]),
        )
        if found.is_reordered and len(own) > 30:
            around = (
                self._decode(one[max(0, found.begin - 32) : found.end + 8])
                for one in (pair.own, pair.partner)
            )
            text, others = around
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
        if continues(pair.own, pair.partner, found.end, found.partner_end, found.run):
            return "rewritten_history"
        return "varying_text"

    def _weigh(self, kind: str, pairs: list[Pair], lines: Sequence[int]) -> Finding:
        fixes: list[Fix] = [AppendOnly(self._tree, self._partners, self._likeness)]
        if kind != "rewritten_history":
            site = _site_of(pairs)
            fixes = [MoveToEnd(site), *[KeepOneOrder(site, self._spelling)] * kind.startswith("reordered")]
        computed, hit_rate, changed, advice = min(map(self._outcome, fixes))
        example = next(pair for pair in pairs if self._kind(pair) == kind)
        return Finding(
            kind=kind,
            summary=f"{WHAT_VARIES[kind]} at token {pairs[0].begin} hides the shared text after it",
            fix=advice,
            position=pairs[0].begin,
            line=lines[example.request],
            requests=changed,
            tokens_lost=self._tree.prompt_tokens - self._tree.cached_tokens - computed,
            hit_rate_if_fixed=hit_rate,
            excerpt=self._excerpt(example),
        )

    def _outcome(self, fix: Fix) -> tuple[int, float, int, str]:
        fixed, changed = refill(self._tree, fix)
        return fixed.prompt_tokens - fixed.cached_tokens, fixed.hit_rate, changed, fix.advice

    def _excerpt(self, pair: Pair) -> str:
        begin, end = pair.begin, pair.found.end
        varying = self._decode(pair.own[begin:end])
        varying = varying if len(varying) <= EXCERPT_CHARACTERS else varying[:EXCERPT_CHARACTERS] + "…"
        before, after = pair.own[max(0, begin - CONTEXT) : begin], pair.own[end : end + CONTEXT]
        return f"{self._decode(before)}«{varying}»{self._decode(after)}"


def _site_of(pairs: list[Pair]) -> Site:
    """Takes the anchors one by one, each time the one with which most pairs agree furthest after it."""
    opening = pairs[0].own[: pairs[0].begin]
    ends = Counter(pair.own[pair.found.end : pair.found.end + ANCHOR].tobytes() for pair in pairs)
    by_text = {pair.own[pair.found.end : pair.found.end + ANCHOR].tobytes(): pair for pair in pairs}
    candidates = [
        by_text[text].own[by_text[text].found.end :][:ANCHOR] for text, _ in ends.most_common(MOST_ANCHORS)
    ]

    def agreement(anchor: Tokens, pair: Pair) -> int:
        own, other = (Site(opening, [anchor]).end_in(tokens) for tokens in (pair.own, pair.partner))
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
    return Site(opening, anchors)
