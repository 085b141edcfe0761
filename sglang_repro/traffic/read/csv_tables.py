"""Reads CSV as spreadsheets and databases save it."""

import csv
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sglang_repro.traffic.read.json_values import MAX_VALUE_CHARACTERS
from sglang_repro.traffic.read.text_files import NOT_UTF_8, BrokenRecord, has_bad_bytes

DELIMITERS = ",;\t|"
HEADER_WITHIN = 10  # Lines. Spreadsheets often have a title above the header.


class Header(NamedTuple):
    line: int
    """0 for a table that has none."""
    delimiter: str
    names: list[str]


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> Header | None:
    lines = [(number, line) for number, line in enumerate(_lines([text]), 1) if line.strip()]
    for number, line in lines[:HEADER_WITHIN]:
        for delimiter in DELIMITERS:
            if is_header(names := _names(line.split(delimiter))):
                return Header(number, delimiter, names)
    return None


def iter_rows(
    pieces: Iterable[str], header: Header, *, skips_spaces: bool = False
) -> Iterator[tuple[int, dict[str, str] | BrokenRecord]]:
    """Yields each row that is not blank with its first line. Columns without a name are left out."""
    csv.field_size_limit(MAX_VALUE_CHARACTERS)
    is_at_end, names, heading = False, header.names, None

    def lines() -> Iterator[str]:
        nonlocal is_at_end, heading
        for number, line in enumerate(_lines(pieces), 1):
            is_at_end = not line.endswith("\n")
            if number == header.line:
                heading = _names(line.split(header.delimiter))
            elif number > header.line:
                yield line

    reader = csv.reader(lines(), delimiter=header.delimiter, strict=True, skipinitialspace=skips_spaces)
    least = max(at for at, name in enumerate(names, 1) if name)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:  # A stray quote takes the lines after it along, and each of them counts.
            lost = range(line, header.line + reader.line_num + 1)
            yield from (
                (at, BrokenRecord(f"not valid CSV ({error})", is_at_end and len(lost) == 1)) for at in lost
            )
            continue
        if not (text := "".join(cells)).strip() or _names(cells) == heading:
            continue  # Joined files repeat the header.
        if len(cells) < least or "".join(cells[len(names) :]).strip():
            yield line, BrokenRecord(f"expected {least} columns, found {len(cells)}", is_at_end)
        elif has_bad_bytes(text):
            yield line, NOT_UTF_8
        else:
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _names(cells: list[str]) -> list[str]:
    return [cell.strip('\ufeff" \n') for cell in cells]


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        yield from (line + "\n" for line in lines)
    yield rest
