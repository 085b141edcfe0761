"""The main branches of a prefix tree, for a figure. It has no text."""

from collections import deque
from collections.abc import Iterable

from sglang_repro.traffic.layout.prefix_tree import Branch, PrefixTree

# The figure leaves out branches with a smaller share of the requests.
LEAST_DRAWN, MOST_DRAWN = 0.005, 2000


class MainBranches:
    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._drawn: dict[Branch, dict[str, int]] = {}
        level = deque[tuple[Iterable[Branch], int]]([(tree.roots.values(), 0)])
        while level and len(self._drawn) < MOST_DRAWN:
            branches, first = level.popleft()
            for branch in sorted(branches, key=lambda branch: -branch.requests):
                if branch.requests < LEAST_DRAWN * len(tree):
                    break
                span = {"begin": branch.end - len(branch.tokens), "end": branch.end}
                self._drawn[branch] = span | {"first_request": first, "requests": branch.requests}
                level.append((branch.children.values(), first))
                first += branch.requests

    @property
    def boxes(self) -> list[dict[str, int]]:
        """Each with the tokens that it spans, and its place among the requests."""
        return [box for box in self._drawn.values() if box["end"]]

    def row_of(self, request: int) -> float | None:
        """The middle of the deepest box that the request is in."""
        boxes = [self._drawn[one] for one in self._tree.path(request) if one in self._drawn]
        return boxes[-1]["first_request"] + boxes[-1]["requests"] / 2 if boxes else None
