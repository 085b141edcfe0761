"""Finds a log's files, and streams the records of each: JSON, CSV or Parquet."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from sglang_repro.traffic.read.csv_tables import find_header, iter_rows
from sglang_repro.traffic.read.json_values import iter_json_values
from sglang_repro.traffic.read.text_files import BrokenRecord, read_pieces

PARQUET_BATCH = 256
_LOG_NAME = re.compile(r"(.+\.(?:jsonl?|ndjson|log|csv|tsv|parquet))([.-][\d_-]+)?(?:\.gz)?", re.IGNORECASE)


def is_log_name(path: Path) -> bool:
    return _LOG_NAME.fullmatch(path.name) is not None


def _oldest_first(path: Path) -> tuple[Path, int, str]:
    """Rotation gives an older file its date, or a higher number. Without times, only this shows the order."""
    name, mark = _LOG_NAME.findall(path.name)[0]
    return path.with_name(name), -int(mark[1:]) if re.fullmatch(r"\.\d{1,4}", mark) else not mark, mark


def files_in(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, and the files of a folder whose names are not those of logs."""
    logs: dict[Path, Path] = {}
    others: list[Path] = []
    for path in (path.expanduser() for path in paths):
        found = [path]
        if path.is_dir():
            inside = sorted(one for one in path.rglob("*") if one.is_file())
            # A hidden folder holds a tool's copies, such as Jupyter's checkpoints of the logs.
            shown = (one for one in inside if "/." not in f"/{one.relative_to(path).as_posix()}")
            found = sorted(filter(is_log_name, shown), key=_oldest_first)
            others += set(inside).difference(found)
            if not found:
                raise ValueError(
                    f"{path} has no file that ends in .json, .jsonl, .ndjson, .log, .csv, .tsv or .parquet"
                )
        logs |= {one.resolve(): one for one in found}
    return list(logs.values()), others


def records_in(
    path: Path, is_header: Callable[[list[str]], bool]
) -> Iterator[tuple[int, dict[str, Any] | BrokenRecord]]:
    """Yields each record with its line. An empty cell is None."""
    first = next(rest := read_pieces(path), "")
    pieces = chain([first], rest)
    if first.startswith("PAR1"):
        return _parquet_rows(path)
    if first.lstrip()[:1] in "{[":
        return iter_json_values(pieces, path)
    if "\0" in first[:16]:
        raise ValueError(f"{path} is neither Parquet nor text in UTF-8; save it as CSV or JSON, in UTF-8")
    if header := find_header(first, is_header):
        return ((line, _without_blanks(row)) for line, row in iter_rows(pieces, header, skips_spaces=True))
    if "\n{" in first:  # After a banner, or a line whose start is cut off.
        return iter_json_values(pieces, path)
    raise ValueError(
        f"{path}, line 1: not valid JSON, nor a table with known columns; map a field that has another name"
    )


def _without_blanks(row: dict[str, str] | BrokenRecord) -> dict[str, Any] | BrokenRecord:
    return row if isinstance(row, BrokenRecord) else {k: v if v.strip() else None for k, v in row.items()}


def _parquet_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow.parquet  # Slow to import.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(PARQUET_BATCH) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield number, {name: _as_logged(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path} as Parquet: {error}") from error


def _as_logged(value: Any) -> Any:
    """Parquet gives each object the keys of all in its column, and a map as pairs."""
    if isinstance(value, list):
        return _as_logged(dict(value)) if value and isinstance(value[0], tuple) else [*map(_as_logged, value)]
    if isinstance(value, dict):
        return {key: _as_logged(inner) for key, inner in value.items() if inner is not None}
    return value.decode(errors="replace") if isinstance(value, bytes) else value
