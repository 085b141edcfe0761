"""Finds the causes of a log's misses, and chains their fixes. A fix is worth what making it saves."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from sglang_repro.traffic.layout.prefix_tree import PrefixTree, shared_length
from sglang_repro.traffic.layout.prompts import PromptEncoder
from sglang_repro.traffic.miss_causes.cause import Example, RequestCause, TokenCause, excerpt
from sglang_repro.traffic.miss_causes.near_duplicates import Similarity
from sglang_repro.traffic.miss_causes.varying_text import VaryingText
from sglang_repro.traffic.progress import with_progress
from sglang_repro.traffic.requests import Request

# To be reported, a cause must cost this share of the prompt tokens, or this many tokens a request.
LEAST_SHARE, LEAST_EACH = 0.01, 24
MOST_TRIED = 8

Cause = RequestCause | TokenCause


class AppliedFix(NamedTuple):
    cause: Cause
    example: Example
    requests: int
    tree: Callable[[], PrefixTree]
    """Makes the trace with this fix, and those before it."""


class Diagnosis:
    def __init__(
        self,
        tree: PrefixTree,
        is_text: Sequence[int],
        requests: Callable[[], Iterable[Request]],
        encoder: PromptEncoder,
    ) -> None:
        self._tree, self._requests, self._encoder = tree, requests, encoder
        self._varying = VaryingText(Similarity(encoder.vocabulary, is_text), encoder.decode)
        self._least = min(LEAST_SHARE * tree.prompt_tokens, LEAST_EACH * len(tree))
        self._counts: dict[tuple[Cause, ...], int] = {(): _computed(tree)}
        self._latest: tuple[tuple[Cause, ...], PrefixTree] = ((), tree)
        self._changed: dict[Cause, int] = {}
        self._examples: dict[Cause, Example] = {}

    def chain(self, suspects: Sequence[RequestCause]) -> list[AppliedFix]:
        """The causes that matter, best first."""
        causes = self._with_token_causes(tuple(suspects))
        # One cause may hide another, so each is judged with all the others fixed.
        for cause in reversed(causes):
            others = tuple(other for other in causes if other is not cause)
            if self._counted(others) - self._counted(causes) < self._least:
                causes = others
        applied: list[AppliedFix] = []
        while len(applied) < len(causes):
            made = [fix.cause for fix in applied]
            # A fix in tokens holds for the trace in which it was found, so those keep their order.
            later = [one for one in causes if isinstance(one, TokenCause) and one not in made][1:]
            options = {
                cause: tuple(one for one in causes if one in (cause, *made))
                for cause in causes
                if cause not in (*made, *later)
            }
            best = min(options, key=lambda cause: self._counted(options[cause]))
            tree = partial(self._fixed, options[best])
            applied.append(AppliedFix(best, self._examples[best], self._changed[best], tree))
        return applied

    def _with_token_causes(self, causes: tuple[Cause, ...]) -> tuple[Cause, ...]:
        """Adds the causes that show in tokens. Each is looked for with the earlier ones fixed."""
        tree, tried = self._fixed(causes), set[object]()
        candidates = self._varying.causes(tree, self._least)
        while len(tried) < MOST_TRIED and (ways := next(candidates, None)):
            if (name := (ways[0].kind, ways[0].example)) in tried:
                continue
            tried.add(name)
            cause, fixed, changed = min(
                ((c, *c.apply_fix(tree)) for c in ways), key=lambda t: _computed(t[1])
            )
            if _computed(tree) - _computed(fixed) >= self._least:
                causes, tree = (*causes, cause), fixed
                self._counts[causes], self._latest = _computed(tree), (causes, tree)
                self._changed[cause], self._examples[cause] = changed, cause.example
                candidates = self._varying.causes(tree, self._least)
        return causes

    def _counted(self, causes: tuple[Cause, ...]) -> int:
        return self._counts.get(causes) or _computed(self._fixed(causes))

    def _fixed(self, causes: tuple[Cause, ...]) -> PrefixTree:
        if causes == self._latest[0]:
            return self._latest[1]
        tree = self._tree
        if in_requests := [cause for cause in causes if isinstance(cause, RequestCause)]:
            requests, tree = with_progress(self._requests(), "Trying a fix", len(tree)), PrefixTree()
            for cause in in_requests:
                requests = self._rewritten(requests, cause)
            for prompt in self._encoder.prompts(requests):
                tree.add(prompt.tokens, 0, prompt.request.cache)
        for one in causes:
            if isinstance(one, TokenCause):
                tree, _ = one.apply_fix(tree)
        self._counts[causes] = _computed(tree)
        if not self._latest[0]:
            self._latest = causes, tree
        return tree

    def _rewritten(self, requests: Iterable[Request], cause: RequestCause) -> Iterator[Request]:
        rewrite, changed, first = cause.rewriter(), 0, None
        for number, request in enumerate(requests):
            yield (fixed := rewrite(request))
            if fixed is not request:
                changed, first = changed + 1, first or (number, request, fixed)
        self._changed[cause] = max(changed, self._changed.get(cause, 0))
        if first and cause not in self._examples:
            logged, rewritten = (prompt.tokens for prompt in self._encoder.prompts(first[1:]))
            begin = shared_length(logged, rewritten) % len(logged)  # A salt changes no token.
            end = len(logged) - shared_length(logged[begin:][::-1], rewritten[begin:][::-1])
            text = cause.excerpt or excerpt(logged, begin, end, self._encoder.decode)
            self._examples[cause] = Example(first[0], begin, text)


def _computed(tree: PrefixTree) -> int:
    return tree.prompt_tokens - tree.cached_tokens
