"""Exactly which characters a literal or class of Python's `re` matches, as ranges of code points."""

import re
import sys
from array import array
from collections.abc import Iterable
from functools import cache, lru_cache
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

Ranges = list[tuple[int, int]]

_SURROGATES = (0xD800, 0xDFFF)
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}


def characters(item: tuple[Any, Any], flags: int) -> Ranges:
    """`item` is a node of `re`'s parse tree that takes one character."""
    kind, value = item
    return _characters((kind, tuple(value) if isinstance(value, list) else value), flags)


@lru_cache(256)
def _characters(item: tuple[Any, Any], flags: int) -> Ranges:
    ranges = _as_written(item, flags)
    if flags & re.IGNORECASE:  # Its rules have special cases, so `re` itself is asked.
        exact, folded = (_cased_matches(item, mode) for mode in (flags & ~re.IGNORECASE, flags))
        ranges = _without([*ranges, *folded - exact], exact - folded)
    return _without(ranges, [_SURROGATES])


def _as_written(item: tuple[Any, Any], flags: int) -> Ranges:
    kind, value = item
    match kind.name:
        case "LITERAL":
            return [(value, value)]
        case "NOT_LITERAL":
            return _complement([(value, value)])
        case "RANGE":
            return [value]
        case "ANY":
            return _complement([] if flags & re.DOTALL else [(ord("\n"), ord("\n"))])
        case "CATEGORY":
            ranges = _category(_CATEGORIES[value.name.rpartition("_")[2]], flags & re.ASCII)
            return _complement(ranges) if "NOT" in value.name else ranges
    negated = value[0][0].name == "NEGATE"
    ranges = [one for member in value[negated:] for one in _as_written(member, flags)]
    return _complement(ranges) if negated else ranges


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, following = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, sys.maxunicode + 1)]:
        if following < low:
            gaps.append((following, low - 1))
        following = max(following, high + 1)
    return gaps


def _without(ranges: Ranges, removed: Iterable[tuple[int, int]]) -> Ranges:
    return _complement([*_complement(ranges), *removed])


def _cased_matches(item: tuple[Any, Any], flags: int) -> set[tuple[int, int]]:
    matcher = _compiler.compile(_parser.SubPattern(_parser.State(), [item]), flags)
    return {(ord(found), ord(found)) for found in matcher.findall(_cased())}


@cache
def _category(escape: str, flags: int) -> Ranges:
    return [(run.start(), run.end() - 1) for run in re.finditer(f"{escape}+", _everything(), flags)]


@cache
def _cased() -> str:
    return "".join(one for one in _everything()[:0x20000] if one.lower() != one or one.upper() != one)


@cache
def _everything() -> str:
    codes = array("I", range(sys.maxunicode + 1)).tobytes()
    return codes.decode(f"utf-32-{sys.byteorder[0]}e", errors="surrogatepass")
