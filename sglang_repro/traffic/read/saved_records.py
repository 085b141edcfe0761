"""A record as it was logged, from the shapes that tables and streams give it."""

import re
from collections.abc import Container
from functools import lru_cache
from typing import Any

from sglang_repro.traffic.read.formats.format import EVENTS, MOST_SHAPES, Record, parsed, value_at
from sglang_repro.traffic.read.values import is_gap

BODIES = ("body", "request", "params")
_OF_BODY = "messages|prompt|input|system|instructions|tools|model|max_[a-z_]*tokens|cache_salt"
# The objects that no path enters, as they start a flattened table's columns. A span's keys have dots.
_UNDERSCORED = re.compile(
    rf"(usage_details|attributes(?=.*\.)|(?:{'|'.join(BODIES)})(?=_+(?:{_OF_BODY})$))_+(.+)"
)
_EVENT = re.compile(r"^data: ?(\{.*)", re.MULTILINE)


def as_logged(record: Record, mapped: Container[str]) -> Record:
    """With a flattened table's columns nested again, a streamed reply's usage, and the body's keys on top.

    A column that the user has `mapped` is what they say, and no part of an object.
    """
    if record and all(isinstance(column, dict) and "0" in column for column in record.values()):
        raise ValueError('this is a table by columns; save it with to_json(orient="records")')
    record = {key if key in mapped else dotted(key): value for key, value in record.items()}
    if "." in "".join(record):  # The flat keys stay, since some have dots of their own.
        record = _filled(record, _nested({key: value for key, value in record.items() if key not in mapped}))
    if usage := _streamed_usage(record.get("response")):
        record = record | {"usage": usage}
    for name in BODIES:
        if isinstance(body := parsed(value_at(record, name), is_prompt=True), dict):
            record = _filled(record, body)
    return record


@lru_cache(MOST_SHAPES)
def dotted(column: str) -> str:
    """`request_messages` becomes `request.messages`. `request_time` may be a server's own, and stays."""
    found = _UNDERSCORED.fullmatch(column.strip().lower().replace(" ", "_"))
    return ".".join(found.groups()) if found else column


def _filled(record: Record, more: Record) -> Record:
    return record | {key: value for key, value in more.items() if is_gap(record.get(key))}


def _nested(flat: Record) -> Record:
    """The objects and lists that keys such as `usage.input` and `messages.0.role` are parts of."""
    parts: dict[str, Record] = {}
    for key, value in flat.items():
        head, dot, rest = key.partition(".")
        if dot and head != "gen_ai" and not is_gap(value):
            parts.setdefault(head, {})[rest] = value
    found: Record = {}
    for head, own in parts.items():
        inner = {key.partition(".")[0]: value for key, value in own.items()} | _nested(own)
        if inner and all(map(str.isdecimal, inner)):
            found[head] = [inner[at] for at in sorted(inner, key=int)]
        else:
            found[head] = own if head == "attributes" else inner  # A span's have dots of their own.
    return found


def _streamed_usage(response: Any) -> Record:
    """From a list of chunks, or the events' text. Anthropic counts the input first, and the output last."""
    is_events = isinstance(response, str) and response.startswith(EVENTS)
    chunks = _EVENT.findall(response) if is_events else parsed(response)
    usage: Record = {}
    for chunk in map(parsed, chunks if isinstance(chunks, list) else ()):
        for path in ("usage", "message.usage", "response.usage"):
            if isinstance(counts := value_at(chunk, path), dict):
                usage |= {key: n for key, n in counts.items() if n or key not in usage}
    return usage
