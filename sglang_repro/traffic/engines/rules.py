"""How much of the shared text a real cache reuses. It never runs out of room, unless its rules say so."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sglang_repro.traffic.layout.prefix_tree import Branch, PrefixTree
from sglang_repro.traffic.layout.vendor_blocks import Block, Mark, message_settings, vendor_blocks
from sglang_repro.traffic.read.summary import duration, plural
from sglang_repro.traffic.requests import Request

Served = NDArray[np.float64]
"""For each request: its prompt's length, and where its read ends, its long-lived write, and its write."""
PROMPT, READ, LONG, WRITE = range(4)
READ_PRICE = 0.1
"""As a share of the input price, where the user gives no prices."""


class Call(NamedTuple):
    """What is kept of a request."""

    number: int
    request: Request
    """Without its prompt."""
    scale: float
    """The log's count of its tokens, over ours."""
    marks: tuple[Mark, ...] = ()
    unhashed: int | None = None
    """Its tokens past the last block, in a log of hashes. None for text."""

    def setting(self, name: str) -> Any:
        return (self.request.settings or {}).get(name)


class Remedy(NamedTuple):
    """A change to the requests' settings, and the rules that then hold."""

    kind: str
    summary: str
    advice: str
    rules: "Rules"
    details: tuple[str, ...] = ()


class LongLife(NamedTuple):
    ttl_s: float
    write_price: float
    setting: str


@dataclass(frozen=True)
class Rules:
    """A cache that reuses the longest prefix that it has, in whole pages."""

    name: str
    page: int = 1
    minimum: int = 0
    ttl_s: float = math.inf
    write_price: float = 1
    """As a multiple of the input price."""
    long_life: LongLife | None = None
    """A longer life that a request may ask for."""
    all_live_long: bool = False
    is_vendor: bool = False
    checkpoints: Callable[[int, int], Iterable[int]] | None = None
    """For a model that resumes only at checkpoints: where they go, given a prompt's length and match."""
    window: int = 0
    """Such a model can resume anywhere in a prompt of up to this length."""
    limit: str = ""
    """Any other limit, in words for the report."""

    def __str__(self) -> str:
        limits = {
            self.limit: self.limit,
            f"pages of {plural(self.page, 'token')}": self.page > 1,
            f"prefixes of {self.minimum:,} tokens or more": self.minimum,
            "checkpoints of the model's state": self.checkpoints,
            f"kept for {duration(self.ttl_s)} by default": self.ttl_s < math.inf,
        }
        said = ", ".join(text for text, holds in limits.items() if holds)
        return f"{self.name} ({said or 'any prefix'})"

    @property
    def relative_prices(self) -> tuple[float, float, float, float]:
        """In the order of `Served`'s columns."""
        return 1, READ_PRICE, self.long_life.write_price if self.long_life else 1, self.write_price

    def blocks(self, request: Request) -> list[Block] | None:
        """None if the model's chat template lays it out, or it has no text."""
        if not self.is_vendor or request.blocks:
            return None
        return list(vendor_blocks(request, message_settings(request) * (self.name == "anthropic")))

    def serve(self, tree: PrefixTree, calls: Sequence[Call]) -> Served:
        rows, saved = [], dict[Branch, set[int]]()
        for call, match in zip(calls, self.matches(tree, calls), strict=True):
            length, read = tree.lengths[call.number], float(match)
            if self.checkpoints:
                read = self._resumed(tree.path(call.number), length, match, saved)
            elif self.page > 1:  # Of the engine's own tokens.
                read = match * call.scale // self.page * self.page / call.scale
            read, write = (end * (round(end * call.scale) >= self.minimum) for end in (read, length))
            rows.append((length, read, write * self.lives_long(call), write))
        return np.array(rows, float)

    def matches(self, tree: PrefixTree, calls: Sequence[Call]) -> Iterator[int]:
        """How many tokens of each prompt are still in the cache."""
        expires: dict[Branch, float] = {}
        for call in calls:
            start, path = call.request.time or 0, tree.path(call.number)
            live = max((branch.end for branch in path if expires.get(branch, -math.inf) >= start), default=0)
            yield min(live, tree.hits[call.number])
            # A vendor's clock runs while the reply is written.
            used = start if self.is_vendor else start + (call.request.duration or 0)
            until = used + self.life_s(self.lives_long(call))
            expires |= {branch: max(until, expires.get(branch, until)) for branch in path}

    def remedies(self, tree: PrefixTree, calls: Sequence[Call]) -> Iterator[Remedy]:
        """Changes of settings that may be worth trying."""
        summary = f"The cache expires after {duration(self.ttl_s)}, during some waits"
        if self.long_life:
            advice = f"ask for {duration(self.long_life.ttl_s)} with {self.long_life.setting}"
            yield Remedy("expired_cache", summary, advice, replace(self, all_live_long=True))
        elif not self.is_vendor:
            advice = "keep the cache through those waits"
            yield Remedy("expired_cache", summary, advice, self.lasting(tree, calls))

    def lasting(self, tree: PrefixTree, calls: Sequence[Call]) -> Self:
        longer = self.long_life and self.long_life._replace(ttl_s=math.inf)
        return replace(self, ttl_s=math.inf, long_life=longer)

    def life_s(self, is_long: bool) -> float:
        return max(self.ttl_s, self.long_life.ttl_s) if is_long and self.long_life else self.ttl_s

    def lives_long(self, call: Call) -> bool:
        return self.all_live_long

    def _resumed(self, path: list[Branch], length: int, match: int, saved: dict[Branch, set[int]]) -> int:
        assert self.checkpoints
        read = max((at for branch in path for at in saved.get(branch, ()) if at <= match), default=0)
        places = [branch.end for branch in path] if length <= self.window else self.checkpoints(length, match)
        for at in (at // self.page * self.page for at in places):
            if at > read or (at > 0 and length <= self.window):
                saved.setdefault(branch_at(path, at), set()).add(at)
        return read


def branch_at(path: Sequence[Branch], length: int) -> Branch:
    """The branch in which a prefix of that length ends. Together with the length, it names the prefix."""
    return path[bisect_left(path, length, key=lambda branch: branch.end)]


def cost_of(served: Served, prices: Any) -> NDArray[np.float64]:
    """Each prompt's cost. Its tokens are read, written for long, written or only computed, in that order."""
    order = [READ, LONG, WRITE, PROMPT]
    tokens = np.diff(np.maximum.accumulate(served[:, order], axis=1), prepend=0)
    return np.asarray((tokens * np.asarray(prices)[..., order]).sum(1))
