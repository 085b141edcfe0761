"""Ways to rewrite a trace's prompts. What a fix is worth is found by making it, and counting again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sglang_repro.traffic.likeness import Likeness
from sglang_repro.traffic.prefix_tree import PrefixTree, Tokens, shared_length


class Fix(Protocol):
    @property
    def advice(self) -> str: ...

    def apply(self, request: int, prompt: Tokens, fixed: PrefixTree) -> Tokens:
        """`fixed` has the requests before this one. The same array comes back if it does not apply."""


@dataclass(frozen=True)
class Site:
    """What lies between a fixed opening and the first of some anchors that follows it."""

    opening: Tokens
    anchors: Sequence[Tokens]

    def end_in(self, prompt: Tokens) -> int | None:
        if shared_length(self.opening, prompt) < len(self.opening):
            return None
        text, width = prompt.tobytes(), prompt.itemsize
        found = (text.find(anchor.tobytes(), self.opening.nbytes) for anchor in self.anchors)
        return next((at // width for at in found if at >= 0 and at % width == 0), None)


@dataclass(frozen=True)
class MoveToEnd:
    site: Site
    advice: str = "move it to the end of the prompt"

    def apply(self, request: int, prompt: Tokens, fixed: PrefixTree) -> Tokens:
        begin, end = len(self.site.opening), self.site.end_in(prompt)
        return prompt if end is None else np.concatenate([prompt[:begin], prompt[end:], prompt[begin:end]])


class KeepOneOrder:
    advice = "always write them in the same order"

    def __init__(self, site: Site, spelling: Sequence[str]) -> None:
        self._site, self._spelling = site, spelling
        self._first_seen: dict[int, Tokens] = {}

    def apply(self, request: int, prompt: Tokens, fixed: PrefixTree) -> Tokens:
        if (end := self._site.end_in(prompt)) is None:
            return prompt
        text = "".join(self._spelling[token] for token in prompt[len(self._site.opening) : end].tolist())
        first = self._first_seen.setdefault(hash("".join(sorted(text))), prompt[:end])
        return np.concatenate([first, prompt[end:]])


class AppendOnly:
    advice = "leave earlier turns as they were, and put what changed at the end"

    def __init__(self, original: PrefixTree, partners: Mapping[int, int], likeness: Likeness) -> None:
        self._original, self._partners, self._likeness = original, partners, likeness
        self._own_end: dict[int, int] = {}
        """Of the requests rewritten so far: where their own text ends, and their changed part starts."""

    def apply(self, request: int, prompt: Tokens, fixed: PrefixTree) -> Tokens:
        if (partner := self._partners.get(request)) is None:
            return prompt
        before = self._original[partner]
        found = self._likeness.difference(prompt, before)
        if found is None or not continues(prompt, before, found.end, found.partner_end, found.run):
            return prompt
        dropped = len(before) - found.partner_end - found.run
        kept = fixed[partner][: self._own_end.get(partner, len(before)) - dropped]
        new = prompt[found.end + found.run :]
        self._own_end[request] = len(kept) + len(new)
        return np.concatenate([kept, new, prompt[found.begin : found.end]])


def continues(prompt: Tokens, partner: Tokens, end: int, partner_end: int, run: int) -> bool:
    """Whether the shared text is the end of the partner, and this prompt goes on from there."""
    return len(partner) - partner_end - run <= 4 < len(prompt) - end - run


def refill(tree: PrefixTree, fix: Fix) -> tuple[PrefixTree, int]:
    """The trace with the fix made, and how many requests it applied to."""
    fixed, changed = PrefixTree(), 0
    for request, outputs in enumerate(tree.output_lengths):
        tokens = tree[request]
        prompt, output = np.split(tokens, [len(tokens) - outputs])
        rewritten = fix.apply(request, prompt, fixed)
        changed += rewritten is not prompt
        fixed.add(np.concatenate([rewritten, output]), outputs)
    return fixed, changed
