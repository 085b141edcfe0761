"""Spells a Python pattern in the few constructs on which all regex libraries agree.

Python's own parser reads it, and every class becomes a list of ranges. So `\\w`, `.`, flags and escapes mean
what they mean to `re.fullmatch`, whichever library builds the automaton.
"""

import re
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from sglang_repro.inputs.charsets import Ranges, characters

MAX_PATTERN_CHARACTERS = 16_384
MAX_REQUIRED_CHARACTERS = 65_536
MAX_SPELLING = 2**20

_REFUSED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repetition",
}


class Pattern(NamedTuple):
    spelling: str
    states: int
    """Roughly how many a nondeterministic automaton over UTF-8 bytes would have."""


def translate(regex: str) -> Pattern:
    if len(regex) > MAX_PATTERN_CHARACTERS:
        raise ValueError(f"the regex has {len(regex)} characters; the limit is {MAX_PATTERN_CHARACTERS}")
    try:
        tree = _parser.parse(regex)
        require_short_runs(tree)
        return _series(tree, tree.state.flags, at_start=True, at_end=True)
    except (re.error, OverflowError) as error:
        raise ValueError(f"the regex is not valid: {error}") from None
    except RecursionError:
        raise ValueError("the regex is nested too deeply") from None


def with_optional_space(regex: str) -> str:
    """Allows a space before a match. Flags and an anchor have to stay in front of it."""
    _, front, rest = re.split(r"\A((?:\(\?[a-zA-Z]+\))*(?:\^|\\A)?)", regex, maxsplit=1)
    translate(spaced := f"{front}[ ]?(?:{rest})")
    return spaced


def first_characters(regex: str) -> Ranges:
    """The characters that a match can start with."""
    translate(regex)
    tree = _parser.parse(regex)
    return _first(tree, tree.state.flags)[0]


def _first(tree: Any, flags: int) -> tuple[Ranges, bool]:
    """The characters that it can start with, and whether it matches the empty text."""
    found: Ranges = []
    for kind, value in tree:
        match kind.name:
            case "BRANCH":
                ways = [_first(way, flags) for way in value[1]]
            case "SUBPATTERN":
                ways = [_first(value[3], flags)]
            case "MAX_REPEAT" | "MIN_REPEAT":
                ways = [_first(value[2], flags), ([], value[0] == 0)]
            case "AT":
                continue
            case _:
                ways = [(characters((kind, value), flags), False)]
        found += [one for ranges, _ in ways for one in ranges]
        if not any(is_empty for _, is_empty in ways):
            return found, False
    return found, True


def require_short_runs(part: Any) -> None:
    """Limits forced text, which the engine's thread works out in one go. `part` is of `re`'s parse tree."""
    if isinstance(part, _parser.SubPattern) and part.getwidth()[0] > MAX_REQUIRED_CHARACTERS:
        raise ValueError(f"the regex has a part that requires over {MAX_REQUIRED_CHARACTERS} characters")
    if isinstance(part, _parser.SubPattern | list | tuple):
        for inner in part:
            require_short_runs(inner)


def _series(tree: Any, flags: int, *, at_start: bool, at_end: bool) -> Pattern:
    taking = [index for index, (kind, _) in enumerate(tree) if kind.name != "AT"]
    first, last = (taking[0], taking[-1]) if taking else (len(tree), -1)
    parts = (
        _item(item, flags, at_start=at_start and index <= first, at_end=at_end and index >= last)
        for index, item in enumerate(tree)
    )
    return _joined("", parts)


def _item(item: tuple[Any, Any], flags: int, *, at_start: bool, at_end: bool) -> Pattern:
    kind, value = item
    match kind.name:
        case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
            return _one_of(characters(item, flags))
        case "BRANCH":
            either = _joined("|", (_series(way, flags, at_start=at_start, at_end=at_end) for way in value[1]))
            return either._replace(spelling=f"(?:{either.spelling})")
        case "SUBPATTERN":
            _, added, removed, inner = value
            removed |= (re.ASCII | re.UNICODE) if added & (re.ASCII | re.UNICODE) else 0
            return _series(inner, flags & ~removed | added, at_start=at_start, at_end=at_end)
        case "MAX_REPEAT" | "MIN_REPEAT":  # Laziness changes what a search finds, not what matches in full.
            return _repeated(value, flags)
        case "AT":
            if (at_start and "BEGINNING" in value.name) or (at_end and "END" in value.name):
                return Pattern("", 0)
            feature = "a word boundary" if "BOUNDARY" in value.name else "an anchor other than at its ends"
        case other:
            feature = _REFUSED.get(other, other)
    raise ValueError(f"the regex has {feature}, which is not supported")


def _repeated(repetition: tuple[int, int, Any], flags: int) -> Pattern:
    least, most, inner = repetition
    body, endless = _series(inner, flags, at_start=False, at_end=False), most == _parser.MAXREPEAT
    spelling = f"(?:{body.spelling}){{{least},{'' if endless else most}}}"
    return Pattern(spelling, max(body.states, 1) * (least + 1 if endless else most))


def _one_of(ranges: Ranges) -> Pattern:
    if not ranges:
        raise ValueError("the regex has a character or class that no text can match")
    members = (f"\\x{{{low:x}}}" + (f"-\\x{{{high:x}}}" if high > low else "") for low, high in ranges)
    wide = sum(high > 0x7F for _, high in ranges)
    return Pattern(f"[{''.join(members)}]", 1 + (min(3 * wide, 8) + wide // 2))


def _joined(separator: str, parts: Any) -> Pattern:
    spellings, length, states = [], 0, 0
    for part in parts:
        if (length := length + len(part.spelling)) > MAX_SPELLING:
            raise ValueError(r"the regex has too many Unicode classes such as \w; (?a) makes them ASCII")
        spellings.append(part.spelling)
        states += part.states
    return Pattern(separator.join(spellings), states)
