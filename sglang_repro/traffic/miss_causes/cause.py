"""The two sorts of cause: one that is fixed in requests, and one that is fixed in their tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sglang_repro.traffic.layout.prefix_tree import PrefixTree, Tokens
from sglang_repro.traffic.requests import Request

Rewrite = Callable[[Request], Request]
"""Called on every request in order. Returns the same object for no change."""
CONTEXT, EXCERPT_CHARACTERS = 8, 120


class Example(NamedTuple):
    request: int
    position: int
    excerpt: str


@dataclass(frozen=True, eq=False)
class RequestCause:
    kind: str
    summary: str
    advice: str
    rewriter: Callable[[], Rewrite]
    excerpt: str = ""
    """Shown in place of the prompt's text, where that would say less."""


@dataclass(frozen=True, eq=False)
class TokenCause:
    kind: str
    summary: str
    advice: str
    apply_fix: Callable[[PrefixTree], tuple[PrefixTree, int]]
    """Gives the trace with the fix made, and how many requests it applied to."""
    example: Example


def excerpt(tokens: Tokens, begin: int, end: int, decode: Callable[[Tokens], str]) -> str:
    varying = decode(tokens[begin:end])
    varying = varying if len(varying) <= EXCERPT_CHARACTERS else varying[:EXCERPT_CHARACTERS] + "…"
    return (
        f"{decode(tokens[max(0, begin - CONTEXT) : begin])}«{varying}»{decode(tokens[end : end + CONTEXT])}"
    )
