"""Finds stop strings and patterns in text that arrives in pieces."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import regex
from regex import _regex_core

from sglang_repro.protocol import Unsupported

# Searches run on the engine's thread, where a pattern that backtracks would hold up everybody. So an output
# has this much CPU time for them, and a little more for each token.
SEARCH_S, SEARCH_S_PER_TOKEN = 0.25, 0.001
# The library unrolls what a repeat requires, at about a microsecond and 400 bytes for each part.
MAX_PARTS = 10_000
# A boundary or a negative lookahead, either of which the end of a text may satisfy; or any escape or class.
_LOOKS_AHEAD = regex.compile(r"(\\[bBM]|\(\?!)|\\.|\[\^?]?(?:\\.|[^]\\])*]", regex.DOTALL)


class StopPattern(NamedTuple):
    ended: regex.Pattern[str]
    growing: regex.Pattern[str]
    """For a text that may go on: wherever it looks ahead, it waits for the next character."""
    unsettled: regex.Pattern[str] | None
    """A negative lookahead may need more. This matches, in part, wherever trying runs into the end."""


def compile_stops(patterns: Sequence[str]) -> list[StopPattern]:
    return [compile_stop(pattern, MAX_PARTS // len(patterns)) for pattern in patterns]


@lru_cache(128)  # Each sample of a prompt asks again.
def compile_stop(pattern: str, most_parts: int = MAX_PARTS) -> StopPattern:
    try:
        if _parts(_parse(pattern)) > most_parts + 2 * len(pattern):
            raise ValueError(f"the repeats of stop_regex {pattern!r} multiply to over {most_parts:,} parts")
        patient = _LOOKS_AHEAD.sub(lambda part: r"(?=[\s\S])" * bool(part[1]) + part[0], pattern)
        compiled = {one: regex.compile(one, cache_pattern=False) for one in {pattern, patient}}
        unsettled = None
        if "(?!" in _LOOKS_AHEAD.findall(pattern):  # The line break ends any comment at the pattern's end.
            unsettled = regex.compile(f"(?>{patient}(?x)\n)(*FAIL)", cache_pattern=False)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"stop_regex {pattern!r} is not a regular expression: {error}") from None
    if _search(compiled[pattern], "", 0, SEARCH_S) is not None:
        raise ValueError(f"stop_regex {pattern!r} matches the empty text, so nothing could be written")
    return StopPattern(compiled[pattern], compiled[patient], unsettled)


def _parse(pattern: str, flags: int = 0) -> Any:
    """By the library's own parser, since only it knows all of its syntax."""
    source = _regex_core.Source(pattern)
    info = _regex_core.Info(flags, source.char_type, {})
    info.guess_encoding, source.ignore_space = regex.UNICODE, bool(flags & regex.VERBOSE)
    try:
        return _regex_core._parse_pattern(source, info)
    except _regex_core._UnscopedFlagSet:  # One such as (?V1), which holds from the start.
        return _parse(pattern, info.global_flags)


def _parts(tree: Any) -> int:
    if isinstance(tree, list | tuple):
        return sum(map(_parts, tree))
    if not isinstance(tree, _regex_core.RegexBase):
        return 0
    inner = _parts([value for name, value in vars(tree).items() if name != "_key"])
    # Under full case folding, a class becomes an alternative for each character that folds to several.
    is_folded = getattr(tree, "case_flags", 0) & regex.FULLCASE and not hasattr(tree, "folded")
    return (100 if is_folded else 1) + inner * (1 + int(getattr(tree, "min_count", 0)))


class StopScanner:
    def __init__(self, stops: Sequence[str], patterns: Sequence[StopPattern] = ()) -> None:
        self._stops, self._patterns = stops, patterns
        self.may_end: Callable[[str], bool] | None = None
        """If set, a stop counts only if the text before it passes this test."""
        self._search_s = SEARCH_S
        self.text = ""
        """What is certain to precede any stop. It only grows."""
        self._held = ""
        self._is_shown: list[bool] = []
        """For each character that is held."""
        self.matched: str | None = None

    def add(self, piece: str, *, is_shown: bool = True, may_stop: bool = True) -> None:
        """A special token's spelling can be part of a stop, but never of the text."""
        if not (self._stops or self._patterns):
            self.text += piece * is_shown
            return
        self._held += piece
        self._is_shown += [is_shown] * len(piece)
        self._search_s += SEARCH_S_PER_TOKEN
        window = self._held
        if not may_stop:
            self._release(len(window))
            return
        found = [(at, one) for one in self._stops for at in _places(one, window)]
        if self._stop_at_first([*found, *self._matches()]):
            return
        may_start = (
            at for at in range(len(window)) if any(one.startswith(window[at:]) for one in self._stops)
        )
        self._release(min([next(may_start, len(window)), *self._possible_starts()]))

    def finish(self) -> None:
        """No more will come: what is held is a stop now, or never."""
        if self._held and not self._stop_at_first(list(self._matches(has_ended=True))):
            self._release(len(self._held))

    def _stop_at_first(self, found: list[tuple[int, str]]) -> bool:
        for start, stop in sorted(found):
            if self.may_end is None or self.may_end(self.text + self._held[:start]):
                self._release(start)
                self._held, self.matched = "", stop
                return True
        return False

    def _matches(self, *, has_ended: bool = False) -> Iterator[tuple[int, str]]:
        """Where in the held text each pattern matches. It sees all before too."""
        for ended, growing, unsettled in self._patterns:
            whole, at, pattern = self.text + self._held, len(self.text), ended if has_ended else growing
            while at <= len(whole) and (start := self._search(pattern, whole, at, False)) is not None:
                if unsettled and not has_ended and self._search(unsettled, whole, start, True) == start:
                    break
                yield start - len(self.text), ended.pattern
                at = start + 1

    def _possible_starts(self) -> Iterator[int]:
        """Where in the held text each pattern may yet match."""
        for _, *patterns in self._patterns:
            for pattern in filter(None, patterns):
                if (start := self._search(pattern, self.text + self._held, len(self.text), True)) is not None:
                    yield start - len(self.text)

    def _search(self, pattern: regex.Pattern[str], text: str, at: int, partial: bool) -> int | None:
        began = time.thread_time()
        start = _search(pattern, text, at, self._search_s, partial)
        self._search_s -= time.thread_time() - began
        return start

    def _release(self, count: int) -> None:
        self.text += "".join(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]


def _search(
    pattern: regex.Pattern[str], text: str, at: int, seconds: float, partial: bool = False
) -> int | None:
    if seconds > 0:
        with suppress(TimeoutError):
            found = pattern.search(text, at, partial=partial, timeout=seconds)
            return None if found is None else max(found.start(), at)
    raise Unsupported(f"stop_regex {pattern.pattern!r} backtracks too much on this output")


def _places(stop: str, text: str) -> Iterator[int]:
    at = -1
    while (at := text.find(stop, at + 1)) >= 0:
        yield at
