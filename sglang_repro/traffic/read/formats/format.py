"""What describes a format: how to know it, where its fields are, and how a record holds requests."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

Record = dict[str, Any]
_FAILURE = re.compile(r"fail(ure|ed)|error(ed)?|[45]\d\d(\.0)?")
_STRUCTURE = re.compile(r"""\[?\s*\{\s*(["'])""")
_OF_PROMPT = re.compile(r"""["'](role["']\s*:|type["']\s*:\s*["'](text|function)|input_schema)""")
MOST_SHAPES = 1024
EVENTS = ("data:", "event:")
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


@lru_cache(MOST_SHAPES)
def plain(name: str) -> str:
    """Alike for `output_tokens`, `outputTokens` and `Output Tokens`."""
    return re.sub(r"(?<=.)[\s_()-]", "", name.lower())


@lru_cache(16 * MOST_SHAPES)
def steps(path: str, keys: tuple[str, ...]) -> list[tuple[str, str | None]]:
    """The keys at which a path may start, in any spelling, each with the rest of the path.

    A flattened table joins several steps in one key, as in `usage.input` or `usage_input`.
    """
    names = path.split(".")
    rests = {plain("".join(names[:n])): ".".join(names[n:]) or None for n in range(1, len(names) + 1)}
    spelt = ((key, plain(key).replace(".", "")) for key in sorted(keys, key=lambda key: key != path))
    return [(key, rests[start]) for key, start in spelt if start and start in rests]


def value_at(value: Any, path: str) -> Any:
    """A key may have dots of its own, a number indexes a list, and JSON in a string is entered."""
    value = parsed(value)
    if isinstance(value, dict):
        for key, inner in steps(path, tuple(value)):
            if (found := value_at(value[key], inner) if inner else value[key]) is not None:
                return found
    elif isinstance(value, list):
        index, _, rest = path.partition(".")
        if index.isdecimal() and int(index) < len(value):
            return value_at(value[int(index)], rest) if rest else value[int(index)]
    return None


def parsed(value: Any, *, is_prompt: bool = False) -> Any:
    """Many exporters write an object or a list as text. Half of a prompt's must not pass for its words."""
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    opening = _STRUCTURE.match(value)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError):
        return json.loads(_python_as_json(value) if opening and opening[1] == "'" else value)
    if is_prompt and opening and _OF_PROMPT.search(value):
        raise ValueError("the prompt's JSON is broken or cut short; a spreadsheet keeps 32,767 characters")
    return value


def is_cut_short(value: Any) -> bool:
    """Whether what `parsed` gave is the text of half an object, or a stream that ends in one."""
    if isinstance(value, str) and value.startswith(EVENTS):
        value = parsed(value.rpartition("data:")[2].strip())
    return isinstance(value, str) and bool(_STRUCTURE.match(value)) and value.count("{") > value.count("}")


@lru_cache(8)
def _python_as_json(text: str) -> str:
    """A data frame's `to_csv` writes objects as Python prints them."""
    return json.dumps(ast.literal_eval(text))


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
    if not isinstance(value := parsed(value), list) or not all(isinstance(one, dict) for one in value):
        raise ValueError(f"{what} must be a list of objects")
    return value
