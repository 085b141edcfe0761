"""What describes a format: how to know it, where its fields are, and how a record holds requests."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

Record = dict[str, Any]
_FAILURE = re.compile(r"fail(ure|ed)|error(ed)?|[45]\d\d(\.0)?")
_TRUE, _FALSE = {"true", "t", "yes", "1", "1.0"}, {"", "false", "f", "no", "0", "none", "null", "nan", "{}"}


class Entry(NamedTuple):
    """One request's part of a record."""

    values: Record
    known: Mapping[str, Any] = {}
    """Fields that have no one place in `values`, and what else the reader should know, such as a `caveat`."""


class Skipped(NamedTuple):
    what: str
    id: str | None = None
    """For a failed reply: the id of its request, which is logged apart and is skipped too."""


NOT_TEXT, FAILED = Skipped("calls that generate no text"), Skipped("failed calls")
FROM_CACHE = Skipped("calls that a gateway answered from its own cache")


def whole(record: Record) -> Iterable[Entry | Skipped]:
    return [Entry(record)]


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    matches: Callable[[Set[str]], object]
    """Given a record's keys, in lower case and in snake case."""
    paths: Mapping[str, str]
    """For each field, the paths at which it is looked for, parted by `|`."""
    entries: Callable[[Record], Iterable[Entry | Skipped]] = whole
    time_unit: str | None = None
    """The unit of its relative times and its waits. None if the format does not say."""
    also_reads: str = ""
    """The keys that `entries` uses."""
    may_lack_prompts: bool = False


def value_at(value: Any, path: str) -> Any:
    """A key may have dots of its own, a number indexes a list, and JSON in a string is entered."""
    value = parsed(value)
    if isinstance(value, dict):
        if path in value:
            return value[path]
        end = path.find(".")
        while end > 0:
            if path[:end] in value and (found := value_at(value[path[:end]], path[end + 1 :])) is not None:
                return found
            end = path.find(".", end + 1)
    elif isinstance(value, list):
        index, _, rest = path.partition(".")
        if index.isdecimal() and int(index) < len(value):
            return value_at(value[int(index)], rest) if rest else value[int(index)]
    return None


def parsed(value: Any) -> Any:
    """Many exporters write an object or a list as JSON text."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return json.loads(value)
        except ValueError:
            pass
    return value


def has_failed(record: Record) -> bool:
    statuses = _flags(record, "status|level|status_code|metadata.status|status.status_code")
    statuses |= _flags(record, "response.status|response.status_code|result.type")
    return any(map(_FAILURE.fullmatch, statuses)) or bool(_flags(record, "error|response.error") - _FALSE)


def reached_no_model(record: Record) -> Skipped | None:
    """For a gateway's record, whose `cache_hit` speaks of whole replies and not of prefixes."""
    if has_failed(record):
        return FAILED
    return FROM_CACHE if _flags(record, "cache_hit|metadata.cache_hit") & _TRUE else None


def _flags(record: Record, paths: str) -> set[str]:
    """As text, since each database and table spells a flag in its own way."""
    found = (value_at(record, path) for path in paths.split("|"))
    return {str(value).strip().lower() for value in found if value}


def objects(value: Any, what: str) -> list[Record]:
    if not isinstance(value, list) or not all(isinstance(one, dict) for one in value):
        raise ValueError(f"{what} must be a list of objects")
    return value
