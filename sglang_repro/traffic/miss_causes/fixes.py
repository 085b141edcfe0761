"""Ways to rewrite a trace's tokens, which need to know nothing of its messages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sglang_repro.traffic.layout.prefix_tree import PrefixTree, Tokens, shared_length
from sglang_repro.traffic.miss_causes.near_duplicates import LEAST_RUN, HashTable, Similarity
from sglang_repro.traffic.progress import with_progress

LAST = 4  # The last few tokens of a prompt need not recur in the next.

Fix = Callable[[int, Tokens, PrefixTree], Tokens]
"""Takes a request's number, its prompt and the fixed trace so far. Returns the same array for no change."""


@dataclass(frozen=True)
class VaryingSpan:
    """What lies between a fixed opening and the first of some anchors that follows it."""

    opening: Tokens
    anchors: Sequence[Tokens]

    def end_in(self, prompt: Tokens) -> int | None:
        if shared_length(self.opening, prompt) < len(self.opening):
            return None
        text, width = prompt.tobytes(), prompt.itemsize
        found = (text.find(anchor.tobytes(), self.opening.nbytes) for anchor in self.anchors)
        return next((at // width for at in found if at >= 0 and at % width == 0), None)

    def move_to_end(self, request: int, prompt: Tokens, fixed: PrefixTree) -> Tokens:
        begin, end = len(self.opening), self.end_in(prompt)
        return prompt if end is None else np.concatenate([prompt[:begin], prompt[end:], prompt[begin:end]])


class KeepOneOrder:
    """A prompt that starts with the same characters as an earlier one takes that one's order."""

    def __init__(self, similarity: Similarity) -> None:
        self._similarity, self._table = similarity, HashTable()

    def apply(self, request: int, prompt: Tokens, fixed: PrefixTree) -> Tokens:
        sums = self._similarity.sums(prompt)
        earlier = self._table.find(sums)
        end = int(np.flatnonzero(earlier >= 0).max(initial=-1)) + 1
        self._table.note(sums[end:], request)
        if not end or shared_length(other := fixed[earlier[end - 1]], prompt) >= end:
            return prompt
        length = int((self._similarity.sums(other) == sums[end - 1]).argmax()) + 1
        return np.concatenate([other[:length], prompt[end:]])


class AppendOnly:
    """Rewrites a prompt that continues an earlier one as: the earlier one, the new text, what changed."""

    def __init__(self, original: PrefixTree, similarity: Similarity) -> None:
        self._original, self._similarity, self._endings = original, similarity, HashTable()
        self._own_end: dict[int, int] = {}
        """For each request that was rewritten: where its own text ends, and the changed part starts."""

    def apply(self, request: int, prompt: Tokens, fixed: PrefixTree) -> Tokens:
        sums = self._similarity.sums(prompt)[:-LAST]
        endings = sums[LEAST_RUN:] - sums[:-LEAST_RUN]
        earlier = self._endings.find(endings[:-LAST])
        self._endings.note(endings[-1:], request)
        if (at := int(np.flatnonzero(earlier >= 0).max(initial=-1))) < 0:
            return prompt
        partner, end = int(earlier[at]), at + LEAST_RUN + 1
        before = self._original[partner]
        is_extended = shared_length(before, prompt) >= end
        if is_extended and partner not in self._own_end:
            return prompt
        found = None if is_extended else self._similarity.difference(prompt, before)
        changed = prompt[found.begin : min(found.end, end)] if found else prompt[:0]
        length = len(before) - self._original.output_lengths[partner]
        kept = fixed[partner][: self._own_end.get(partner, length) - LAST]
        self._own_end[request] = len(kept) + len(prompt) - end
        return np.concatenate([kept, prompt[end:], changed])


def continues(prompt: Tokens, partner: Tokens, end: int, partner_end: int, run: int) -> bool:
    """Whether the shared text is the end of the partner, and this prompt goes on from there."""
    return len(partner) - partner_end - run <= LAST < len(prompt) - end - run


def apply_fix(
    is_text: Sequence[int], make_fix: Callable[[PrefixTree], Fix], tree: PrefixTree
) -> tuple[PrefixTree, int]:
    """The trace with the fix made, and how many requests it applied to."""
    fix, fixed, changed = make_fix(tree), PrefixTree(), 0
    for request, outputs in with_progress(enumerate(tree.output_lengths), "Trying a fix", len(tree)):
        tokens = tree[request]
        prompt, output = tokens[: len(tokens) - outputs], tokens[len(tokens) - outputs :]
        rewritten = fix(request, prompt, fixed) if is_text[request] else prompt
        changed += rewritten is not prompt
        fixed.add(np.concatenate([rewritten, output]), outputs, tree.caches[request])
    return fixed, changed
