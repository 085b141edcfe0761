"""What any prefix cache could save on a log's prompts, and why not more."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sglang_repro.traffic.cache.hit_curve import HitCurve
from sglang_repro.traffic.layout.prefix_tree import PrefixTree
from sglang_repro.traffic.layout.prompts import Prompt, PromptEncoder
from sglang_repro.traffic.miss_causes.cause import Example
from sglang_repro.traffic.miss_causes.diagnosis import Count, Diagnosis
from sglang_repro.traffic.miss_causes.expiry import expired
from sglang_repro.traffic.miss_causes.history import HistoryEdits
from sglang_repro.traffic.miss_causes.passages import PassageOrder
from sglang_repro.traffic.miss_causes.tools import ToolChanges
from sglang_repro.traffic.progress import with_progress
from sglang_repro.traffic.read.summary import ReadSummary, TokenCheck, duration, plural
from sglang_repro.traffic.report.main_branches import MainBranches
from sglang_repro.traffic.requests import Request

if TYPE_CHECKING:
    from sglang_repro.inputs.tokenizer import Tokenizer

PAGE_SIZES = (1, 16, 32)
CURVE_POINTS, SMALLEST_CACHE = 40, 256
CACHE_TTL_S = 300


class Prices(NamedTuple):
    """Of a million prompt tokens."""

    computed: float
    cached: float

    def cost(self, count: Count) -> float:
        return (count.computed * self.computed + count.cached_tokens * self.cached) / 1e6


@dataclass(frozen=True)
class Finding:
    kind: str
    summary: str
    fix: str
    position: int
    """In tokens."""
    file: str
    line: int
    """Of one request that has it."""
    requests: int
    tokens_lost: int
    hit_rate_if_fixed: float
    """With the findings before it fixed too."""
    money_saved: float | None
    excerpt: str
    """That request's text there, with what varies between « and »."""
    tree_row: float | None
    """Where that request lies in the figure of the tree."""


class Explanation:
    def __init__(
        self,
        tokenizer: "Tokenizer",
        page_sizes: Sequence[int] = PAGE_SIZES,
        cache_ttl_s: float = CACHE_TTL_S,
        prices: Prices | None = None,
    ) -> None:
        self._ttl_s, self._prices = cache_ttl_s, prices
        self._encoder, self._tree = PromptEncoder(tokenizer), PrefixTree()
        self._curves = list(map(HitCurve, page_sizes))
        self._detectors = HistoryEdits(), ToolChanges(), PassageOrder()
        self._requests: Iterable[Request] = ()
        self._refused: set[int] = set()
        # A little of each request that has a prompt. A log's text is not kept.
        self._files: list[str] = []
        self._lines, self._is_text = array("q"), bytearray()
        self._starts, self._ends, self._logged_hits = array("d"), array("d"), array("d")
        self._interned: dict[object, Any] = {}
        self.check = TokenCheck()
        self.lengths = {"prompt": array("q"), "output": array("q")}

    def read(self, requests: Iterable[Request], summary: ReadSummary | None = None) -> None:
        """They are gone through again for each fix that is tried. `summary` counts those that are odd."""

        def count_odd(number: int, request: Request, cause: str) -> None:
            assert summary is not None
            self._refused.add(number)
            summary.count_odd(cause, request.place)

        self._requests = requests
        measured = self._measured(with_progress(requests, "Counting"))
        for prompt in self._encoder.prompts(measured, count_odd if summary else None):
            for detector in self._detectors:
                detector.observe(prompt.request)
            self.add(prompt)
        if summary:
            summary.require_few_odd(len(self._refused), summary.requests)

    def add(self, prompt: Prompt) -> None:
        (request, tokens, outputs), number = prompt, len(self._tree)
        cache = (*request.cache, request.blocks and request.blocks.scope)
        runs = self._tree.add(tokens, outputs, self._interned.setdefault(cache, cache))
        length = len(tokens) - outputs
        for curve in self._curves:
            curve.add(number, len(tokens), length - 1, runs)
        self._files.append(self._interned.setdefault(request.file, request.file))
        self._lines.append(request.line)
        self._is_text.append(not request.blocks)
        self._starts.append(start := math.nan if request.time is None else request.time)
        self._ends.append(start + (request.duration or 0))
        logged, cached = request.input_tokens, request.cached_tokens
        self._logged_hits.append(cached / logged if logged and cached is not None else math.nan)
        if logged and not request.blocks:
            self.check.add(length, logged)
        self.lengths["prompt"].append(length)

    def result(self) -> dict[str, Any]:
        tree, findings = self._tree, self.findings()
        largest = max([2 * SMALLEST_CACHE, *(curve.pages * curve.page_tokens for curve in self._curves)])
        sizes = (
            np.geomspace(SMALLEST_CACHE, largest, CURVE_POINTS).round().astype(int).tolist() if tree else []
        )
        rate, count = tree.hit_rate if tree else None, Count(tree.prompt_tokens, tree.cached_tokens)
        return {
            "requests": len(tree) or len(self.lengths["prompt"]),
            "prompt_tokens": tree.prompt_tokens or sum(self.lengths["prompt"]),
            "lengths": {name: _spread(lengths) for name, lengths in self.lengths.items() if lengths},
            "optimal_hit_rate": rate,
            "findings": list(map(asdict, findings)),
            "hit_rate_after_all_fixes": findings[-1].hit_rate_if_fixed if findings else rate,
            "cost": self._prices.cost(count) if self._prices and tree else None,
            "cache_tokens": sizes,
            "hit_rate_by_page_size": {
                str(curve.page_tokens): [curve.cached_tokens(size) / tree.prompt_tokens for size in sizes]
                for curve in (self._curves if tree else ())
            },
            "tree": self._main_branches.boxes,
        }

    def findings(self) -> list[Finding]:
        if not self._tree:
            return []
        diagnosis = Diagnosis(self._tree, self._is_text, self._with_prompts, self._encoder)
        fixes, fixed = diagnosis.chain([cause for detector in self._detectors for cause in detector.causes()])
        findings = [
            self._finding(cause.kind, cause.summary, cause.advice, example, requests, before, after)
            for cause, example, requests, before, after in fixes
        ]
        if not any(start > self._ttl_s for start in reversed(self._starts)):
            return findings
        lost = expired(fixed, self._starts, self._ends, self._logged_hits, self._ttl_s)
        if lost.tokens < diagnosis.least:
            return findings
        kept = Count(fixed.prompt_tokens, fixed.cached_tokens)
        expiring = Count(fixed.prompt_tokens, fixed.cached_tokens - lost.tokens)
        summary = (
            f"A cache that expires after {duration(self._ttl_s)} does so during the wait before "
            f"{plural(lost.requests, 'request')}, and hits {expiring.hit_rate:.1%}"
        )
        example = Example(lost.worst, lost.position, f"a wait of {duration(lost.wait_s)}")
        fix = "keep the cache through those waits"
        return [
            *findings,
            self._finding("expired_cache", summary, fix, example, lost.requests, expiring, kept),
        ]

    @cached_property
    def _main_branches(self) -> MainBranches:
        return MainBranches(self._tree)

    def _measured(self, requests: Iterable[Request]) -> Iterator[Request]:
        for request in requests:
            if request.output_tokens is not None:
                self.lengths["output"].append(request.output_tokens)
            if not request.has_prompt:
                self.lengths["prompt"].append(request.input_tokens or 0)
            else:
                yield request

    def _with_prompts(self) -> Iterator[Request]:
        with_prompts = enumerate(request for request in self._requests if request.has_prompt)
        return (request for number, request in with_prompts if number not in self._refused)

    def _finding(
        self, kind: str, summary: str, fix: str, example: Example, requests: int, before: Count, after: Count
    ) -> Finding:
        return Finding(
            kind=kind,
            summary=summary,
            fix=fix,
            position=example.position,
            file=self._files[example.request],
            line=self._lines[example.request],
            requests=requests,
            tokens_lost=before.computed - after.computed,
            hit_rate_if_fixed=after.hit_rate,
            money_saved=self._prices.cost(before) - self._prices.cost(after) if self._prices else None,
            excerpt=example.excerpt,
            tree_row=self._main_branches.row_of(example.request),
        )


def causes(requests: Sequence[Request], tokenizer: "Tokenizer") -> list[Finding]:
    """Why these requests, in this order, miss the cache."""
    explanation = Explanation(tokenizer, page_sizes=())
    explanation.read(requests)
    return explanation.findings()


def _spread(lengths: Sequence[int]) -> dict[str, int]:
    p50, p95, longest = np.percentile(lengths, (50, 95, 100)).astype(int).tolist()
    return {"p50": p50, "p95": p95, "max": longest}
