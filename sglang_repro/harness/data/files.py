"""Reads data files as people save them. An error names the file and the line."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from sglang_repro.traffic.read.csv_tables import DELIMITERS, Header, find_header, iter_rows
from sglang_repro.traffic.read.json_values import iter_json_values
from sglang_repro.traffic.read.text_files import PIECE, BrokenRecord, read_pieces

MAX_FILE_BYTES, LEADING_BYTES = 256 * 2**20, 64 * 2**20


@dataclass(frozen=True)
class Row:
    place: str
    fields: dict[str, Any]

    def problem(self, cause: str) -> ValueError:
        return ValueError(f"{self.place}: {cause}")

    def text(self, name: str) -> str:
        value = self.fields.get(name)
        if not isinstance(value, str) or not value.strip():
            raise self.problem(f"{name!r} must be text, not {value!r}" if value else f"{name!r} is missing")
        return value

    def count(self, name: str) -> int:
        if not str(value := self.fields.get(name)).strip().removesuffix(".0").isdecimal():
            raise self.problem(f"{name!r} must be a whole number, not {value!r}")
        return int(float(str(value)))


def read_json_rows(path: Path) -> list[Row]:
    """One object a line, objects that span lines, or an array of them. A bare string is a row's "text"."""
    return require_rows(list(_rows(iter_json_values([_read_text(path)], path, (dict, str)), path)), path)


def leading_json_rows(path: Path) -> Iterator[Row]:
    """The rows in the first `LEADING_BYTES` of a file of any size, parsed as they are asked for."""
    text, is_cut = _read_text(path, LEADING_BYTES), path.stat().st_size > LEADING_BYTES
    return _rows(iter_json_values([text], path, is_cut=is_cut), path)


def read_csv_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    """Rows of these columns: in this order, or in that of a header which names them. Values stay text."""
    if (text := _read_text(path))[:4].lower() == "sep=":  # Excel's hint.
        text = "\n" + text.partition("\n")[2]
    wanted = [column.lower() for column in columns]
    header = find_header(text[:PIECE], lambda names: {wanted[0], wanted[-1]} <= set(map(str.lower, names)))
    header = header or Header(0, _delimiter(text, len(columns)), wanted)
    names = [name.lower() for name in header.names]
    header = header._replace(names=names if set(wanted) <= set(names) else wanted)
    rows = require_rows(list(_rows(iter_rows([text], header), path)), path)
    return [Row(row.place, {column: row.fields[column.lower()] for column in columns}) for row in rows]


def require_rows(rows: list[Row], source: Path | str) -> list[Row]:
    if not rows:
        raise ValueError(f"{source} has no rows")
    return rows


def _read_text(path: Path, first_characters: int | None = None) -> str:
    too_large = ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    if first_characters is None and path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise too_large
    text = "".join(islice(read_pieces(path), (first_characters or MAX_FILE_BYTES) // PIECE + 1))
    if first_characters is None and len(text) > MAX_FILE_BYTES:  # It was gzipped.
        raise too_large
    if "\0" in text:
        raise ValueError(f"{path} is not a text file; save it as UTF-8")
    return text


def _rows(values: Iterable[tuple[int, Any]], path: Path) -> Iterator[Row]:
    """A data set is taken whole or not at all."""
    for line, value in values:
        if isinstance(value, BrokenRecord):
            raise ValueError(f"{path}, line {line}: {value.cause}")
        yield Row(f"{path}, line {line}", {"text": value} if isinstance(value, str) else value)


def _delimiter(text: str, width: int) -> str:
    def rows_that_fit(delimiter: str) -> int:
        sample = csv.reader(io.StringIO(text[: PIECE // 2]), delimiter=delimiter)
        return sum(len(cells) >= width for cells in sample)

    return max(DELIMITERS, key=rows_that_fit)
