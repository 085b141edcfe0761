"""Reads JSON values one at a time from text of any length: a value a line, over lines, or in one array."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sglang_repro.traffic.read.text_files import NOT_UTF_8, BrokenRecord, has_bad_bytes

MAX_VALUE_CHARACTERS, MAX_NESTING = 32 * 2**20, 100
TOO_DEEP = BrokenRecord(f"the JSON is nested too deeply; the limit is {MAX_NESTING} levels")
_BLANK = re.compile(r"[\s\ufeff]*")  # Joined files keep their byte order marks.
_ARRAY = re.compile(r'\[\s*([][{"]|\Z)')  # Unlike "[INFO] started".
_ANOTHER_LINE, _LAST_TOKEN = re.compile(r"\n\s*\S"), re.compile(r"[\w.+\\-]*\s*")
_DECODER = json.JSONDecoder()


def iter_json_values(
    pieces: Iterable[str], path: Path, kinds: tuple[type, ...] = (dict,), *, is_cut: bool = False
) -> Iterator[tuple[int, Any]]:
    """Yields each value with its first line. One that is invalid, or not of `kinds`, is a BrokenRecord.

    Nothing shows where a broken array goes on, so that raises. If the text `is_cut`, it may end anywhere.
    """
    text, in_array, indent = _Text(pieces), False, 0
    while text.at < len(text.held) or text.read_more():
        if (blank := _BLANK.match(text.held, text.at)) and blank[0]:
            indent = len(blank[0].rpartition("\n")[2])
            text.move_to(blank.end())
        elif text.held[text.at] in ",]" if in_array else _ARRAY.match(text.held, text.at):
            in_array = text.held[text.at] != "]"
            text.move_to(text.at + 1)
        else:
            line, (value, end) = text.line, _decoded(text, kinds, in_array)
            if end is not None:
                text.move_to(end)
            elif is_cut and value.is_cut:
                return
            elif in_array:
                raise ValueError(f"{path}, line {line}: {value.cause}")
            elif text.skip_value(indent):
                value = value._replace(is_cut=False)
            yield line, value
    if in_array and not is_cut:
        raise ValueError(f"{path}, line {text.line}: not valid JSON (the array never ends)")


class _Text:
    """A place in a text of which only a part is held."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._unread, self.held, self.at, self.line = iter(pieces), "", 0, 1

    def read_more(self) -> bool:
        self.held, self.at = self.held[self.at :], 0
        before = len(self.held)
        while len(self.held) <= 2 * before and (piece := next(self._unread, "")):  # Keeps the retries linear.
            self.held += piece
        return len(self.held) > before

    def move_to(self, end: int) -> None:
        self.line += self.held.count("\n", self.at, end)
        self.at = end

    def skip_value(self, indent: int) -> bool:
        """To the next line that is not indented under it. Returns whether any line followed its first."""
        start, first = re.compile(rf"\n(?=[ \t]{{0,{indent}}}[^\s}}\]])"), self.line
        while not (found := start.search(self.held, self.at)):
            self.move_to(max(self.at, len(self.held.rstrip())))
            if not self.read_more():
                has_lines = self.line > first
                self.move_to(len(self.held))
                return has_lines
        self.move_to(found.start())
        return True


def _decoded(text: _Text, kinds: tuple[type, ...], in_array: bool) -> tuple[Any, int | None]:
    """The value here, and its end if that is known."""
    too_long = BrokenRecord(f"longer than the limit of {MAX_VALUE_CHARACTERS // 2**20} MiB")
    while True:
        try:
            value, end = _DECODER.raw_decode(text.held, text.at)
            break
        except json.JSONDecodeError as error:
            # No token spans lines, so a fault with more lines after it is not just the end of a piece.
            is_last = not _ANOTHER_LINE.search(text.held, error.pos)
            if is_last and len(text.held) - text.at > MAX_VALUE_CHARACTERS:
                return too_long, None
            is_cut = error.msg.startswith("Unterminated") or _LAST_TOKEN.fullmatch(text.held, error.pos)
            if not (is_last and text.read_more()):
                return BrokenRecord(f"not valid JSON ({error.msg})", bool(is_cut)), None
        except RecursionError:
            return TOO_DEEP, None
        except ValueError as error:  # A number of thousands of digits.
            return BrokenRecord(f"not valid JSON ({error})"), None
    source = text.held[text.at : end]
    if len(source) > MAX_VALUE_CHARACTERS:
        return too_long, end
    if source.count("[") + source.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
        return TOO_DEEP, end
    if not isinstance(value, kinds):  # A line of prose may start with a number.
        return BrokenRecord("expected a JSON object"), end if in_array else None
    return NOT_UTF_8 if has_bad_bytes(source) else value, end


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [
        one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
    ]:
        depth, level = depth + 1, [inner for one in level for inner in one]
    return depth
