"""Reads data files as people save them. An error names the file and the line."""

import codecs
import csv
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_repro.traffic.json_values import iter_json_values

MAX_FILE_BYTES = 256 * 2**20
DELIMITERS = (",", ";", "\t", "|")
HEADER_WITHIN = 10  # Rows. Spreadsheets often have a title above the header.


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


def read_text(path: Path, warn: Callable[[str], None], first_bytes: int | None = None) -> str:
    try:
        if first_bytes is None and path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        with path.open("rb") as file:
            raw, is_whole = file.read(first_bytes), not file.read(1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(raw, final=is_whole)
    except UnicodeDecodeError as error:
        text = raw.decode("cp1252", errors="replace")
        line = raw.count(b"\n", 0, error.start) + 1
        # Any valid non-ASCII UTF-8 means a damaged file, not one that Excel saved in its Western default.
        if "\ufffd" in text or not raw.decode("utf-8", errors="ignore").isascii():
            raise ValueError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from error
        warn(f"{path.name} is not UTF-8 (line {line}), and was read as Windows-1252.")
    if "\0" in text:
        raise ValueError(f"{path} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json_lines(text: str, path: Path) -> list[Row]:
    return list(iter_json_rows(text, path))


def iter_json_rows(text: str, path: Path, *, is_cut: bool = False) -> Iterator[Row]:
    """One object a line. Objects that span lines, or an array of them, are read too.

    A bare string is an object with that as its "text". If the text `is_cut`, its rows end where it breaks.
    """
    for line, value in iter_json_values([text], path, is_cut=is_cut):
        if not isinstance(value, dict | str):
            raise ValueError(f"{path}, line {line}: expected a JSON object")
        yield Row(f"{path}, line {line}", {"text": value} if isinstance(value, str) else value)


def parse_csv(text: str, path: Path, columns: Sequence[str]) -> list[Row]:
    """Rows of these columns: in this order, or in that of a header which names them. Values stay text."""
    first_line, _, rest = text.partition("\n")
    if first_line.lower().startswith("sep="):  # Excel's hint.
        text = "\n" + rest
    records = list(_records(text, path, _delimiter(text, len(columns))))

    names = [column.lower() for column in columns]
    places = list(range(len(columns)))
    width, header = len(columns), None
    for index, (_, cells) in enumerate(records[:HEADER_WITHIN]):
        labels = _labels(cells)
        if names[0] in labels and names[-1] in labels:
            records, header = records[index + 1 :], labels
            if set(names) <= set(labels):
                places, width = [labels.index(name) for name in names], len(labels)
            break

    rows = []
    for line, cells in records:
        if _labels(cells) == header:  # Joined files repeat it.
            continue
        if len(cells) <= max(places) or any(cell.strip() for cell in cells[width:]):
            raise ValueError(
                f"{path}, line {line}: expected {len(columns)} columns ({', '.join(columns)}), "
                f"found {len(cells)}"
            )
        rows.append(
            Row(f"{path}, line {line}", {c: cells[at] for c, at in zip(columns, places, strict=True)})
        )
    return rows


def _labels(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _delimiter(text: str, width: int) -> str:
    def rows_that_fit(delimiter: str) -> int:
        sample = csv.reader(io.StringIO(text[: csv.field_size_limit()]), delimiter=delimiter)
        return sum(len(cells) >= width for cells in sample)

    return max(DELIMITERS, key=rows_that_fit)


def _records(text: str, path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line where it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: not valid CSV ({error})") from error
