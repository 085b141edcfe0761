"""The main branches of a prefix tree, for a figure. It has no text."""

from collections import deque

from sglang_repro.traffic.layout.prefix_tree import Branch, PrefixTree

# The figure leaves out branches with a smaller share of the requests.
LEAST_DRAWN, MOST_DRAWN = 0.005, 2000


class MainBranches:
    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._drawn: dict[Branch, dict[str, int]] = {}
        level = deque([(list(tree.roots.values()), 0, 0)])
        while level and len(self._drawn) < MOST_DRAWN:
            branches, depth, first = level.popleft()
            for branch in sorted(branches, key=lambda branch: -branch.requests):
                if branch.requests < LEAST_DRAWN * len(tree):
                    break
                end = depth + len(branch.tokens)
                self._drawn[branch] = {
                    "begin": depth,
                    "end": end,
                    "first_request": first,
                    "requests": branch.requests,
                }
                level.append((list(branch.children.values()), end, first))
                first += branch.requests

    @property
    def boxes(self) -> list[dict[str, int]]:
        """Each with the tokens that it spans, and its place among the requests."""
        return [box for box in self._drawn.values() if box["end"]]

    def row_of(self, request: int) -> float | None:
        """The middle of the deepest box that the request is in."""
        box = next(
            (self._drawn[one] for one in reversed(self._tree.path(request)) if one in self._drawn), None
        )
        return None if box is None else box["first_request"] + box["requests"] / 2
