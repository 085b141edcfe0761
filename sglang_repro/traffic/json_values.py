"""Reads JSON values one at a time from text of any length: a value a line, over lines, or in one array."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

MAX_VALUE_CHARACTERS, MAX_NESTING = 32 * 2**20, 100
_BLANK = re.compile(r"[\s\ufeff]*")  # Joined files keep their byte order marks.


def iter_json_values(pieces: Iterable[str], path: Path, *, is_cut: bool = False) -> Iterator[tuple[int, Any]]:
    """Each with the line where it starts. If the text `is_cut`, its values end where it breaks."""
    decoder, unread = json.JSONDecoder(), iter(pieces)
    text, at, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        nonlocal text, at
        text, at, before = text[at:], 0, len(text) - at
        while len(text) <= 2 * before and (piece := next(unread, "")):  # Doubling keeps the retries linear.
            text += piece
        return len(text) > before

    while at < len(text) or read_more():
        if (blank := _BLANK.match(text, at)) and blank[0]:
            end = blank.end()
        elif text[at] in (",]" if in_array else "["):
            end, in_array = at + 1, text[at] != "]"
        else:
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # No token spans lines, so a fault with more lines after it is not just the end of a piece.
                if not text[error.pos :].partition("\n")[2].strip():
                    _require_size(len(text) - at, path, line)
                    if read_more():
                        continue
                    if is_cut:
                        return
                    raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg})") from None
                fault = line + in_array * text.count("\n", at, error.pos)
                raise ValueError(f"{path}, line {fault}: not valid JSON ({error.msg})") from None
            except RecursionError:
                raise _too_deep(path, line) from None
            except ValueError as error:  # A number of thousands of digits.
                raise ValueError(f"{path}, line {line}: not valid JSON ({error})") from None
            _require_size(end - at, path, line)
            if (
                text.count("[", at, end) + text.count("{", at, end) > MAX_NESTING
                and _depth(value) > MAX_NESTING
            ):
                raise _too_deep(path, line)
            yield line, value
        line += text.count("\n", at, end)
        at = end
    if in_array and not is_cut:
        raise ValueError(f"{path}, line {line}: not valid JSON (the array never ends)")


def _require_size(characters: int, path: Path, line: int) -> None:
    if characters > MAX_VALUE_CHARACTERS:
        raise ValueError(f"{path}, line {line}: longer than the limit of {MAX_VALUE_CHARACTERS // 2**20} MiB")


def _too_deep(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: the JSON is nested too deeply; the limit is {MAX_NESTING} levels"
    )


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [
        one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
    ]:
        depth, level = depth + 1, [inner for one in level for inner in one]
    return depth
