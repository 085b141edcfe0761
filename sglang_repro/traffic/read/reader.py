"""Turns the records of a log's files into requests, in their order, by the description of each format."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from sglang_repro.protocol import Message
from sglang_repro.traffic.layout.synthetic_text import token_estimate
from sglang_repro.traffic.read.formats import FORMATS, LAST_RESORTS
from sglang_repro.traffic.read.formats.apis import INPUT_PARTS, OPENAI, SETTINGS
from sglang_repro.traffic.read.formats.format import (
    MOST_SHAPES,
    Entry,
    Format,
    Record,
    Skipped,
    is_cut_short,
    parsed,
    plain,
    steps,
    value_at,
)
from sglang_repro.traffic.read.log_files import records_in
from sglang_repro.traffic.read.messages import as_json, content_of, marked_at_end, text_of, tools_of, turns_of
from sglang_repro.traffic.read.saved_records import BODIES, as_logged, dotted
from sglang_repro.traffic.read.summary import CUT, ReadSummary
from sglang_repro.traffic.read.text_files import BrokenRecord
from sglang_repro.traffic.read.values import (
    UNITS,
    identifier,
    is_gap,
    parse_blocks,
    parse_count,
    parse_duration,
    parse_time,
    unit_in,
    unit_since_1970,
)
from sglang_repro.traffic.requests import Blocks, Request

FIELDS = (
    *("messages", "prompt", "system", "tools", "hash_ids", "time", "end_time", "think_time", "conversation"),
    *("input_tokens", "output_tokens", "cached_tokens", "max_tokens", "model", "cache_salt", "tenant"),
)
_COUNTS = {f"{name}_tokens" for name in ("input", "output", "cached", "written", "long_written", "max")}
_NAMES = {"conversation", "model", "cache_salt", "tenant", "group", "id", "parent", "trace_id"}
MOONCAKE_BLOCK = 512
_OF_ONE_API = {"messages", "prompt", "system", "input"}
_PROMPTS = ("messages", "prompt", "hash_ids", "input_tokens")
ABRIDGED = "(litellm_truncated"
_REDACTED = re.compile(
    r"[\W_]*(redacted(-by-litellm)?|masked)[\W_]*|\*{3,}"
    r"|[\[<][\w ]{0,20}(redacted|masked|filtered|omitted|scrubbed|elided|truncated)[\w ']{0,40}[\]>]",
    re.IGNORECASE,
)

Lookups = list[tuple[str, str, str | None]]
"""A field, a key, and the path inside its value if there is one."""


class Reader:
    def __init__(
        self,
        fields: Mapping[str, str | None],
        time_unit: str | None,
        block_size: int | None,
        summary: ReadSummary,
    ) -> None:
        self._fields = {name: str(path) if path else "" for name, path in fields.items()}
        self._time_unit, self._block_size, self._summary = time_unit, block_size, summary
        self._format = lru_cache(MOST_SHAPES)(self._find_format)
        self._lookups = lru_cache(MOST_SHAPES)(self._plan)
        self._records = self._traces = 0
        self._calls: set[int] = set()
        self._hashed_file: str | None = None
        self._counts_from_start: set[Format] = set()
        self.unmatched = {name for name, path in self._fields.items() if path}
        self.replies = defaultdict[str | None, list[Request | None]](list)
        """The replies that were logged apart from their requests, by id. None stands for a failure."""
        self.tools: dict[str, tuple[str, ...]] = {}
        """The tools of each file that lists only tools."""

    def requests_in(self, path: Path) -> Iterator[Request]:
        file = str(path)
        for line, record in records_in(path, self._is_header):
            self._records += 1
            if isinstance(record, BrokenRecord):
                self._summary.count_odd(CUT if record.is_cut else record.cause, f"{file}, line {line}")
                continue
            with self._counting_odd(file, line):
                yield from self._requests(record, file, line)

    def _is_header(self, names: list[str]) -> bool:
        paths = (name for name in map(dotted, names) if re.fullmatch(r"[\w.]+", name))
        heads = tuple(path.partition(".")[0].lower() for path in paths)
        return bool(self._format(tuple(names)) or self._format(heads) or set(heads) & set(BODIES))

    @contextmanager
    def _counting_odd(self, file: str, line: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            self._summary.count_odd(str(error), f"{file}, line {line}")

    def _requests(self, record: Record, file: str, line: int) -> Iterator[Request]:
        if record.keys() == {"type", "function"}:
            self.tools[file] = (*self.tools.get(file, ()), *tools_of(record))
            return
        record = as_logged(record, self._fields.values())
        # A table of calls to several APIs gives each row the columns of all.
        own = tuple(key for key in record if key.lower() not in _OF_ONE_API or not is_gap(record[key]))
        if (format := self._format(own) or self._format(tuple(record))) is None:
            raise ValueError(
                "expected messages, prompt, hash_ids or a known format; map a field that has another name"
            )
        respelt = _respellings(format.also_reads, tuple(record))
        for entry in format.entries({respelt.get(key, key): value for key, value in record.items()}):
            if isinstance(entry, Skipped):
                self._summary.skipped[entry.what] += 1
                if entry.id:
                    self.replies[entry.id].append(None)
                continue
            with self._counting_odd(file, line):  # One record may hold many.
                yield from self._entry_requests(self._found(entry, format), format, file, line)

    def _entry_requests(self, found: Record, format: Format, file: str, line: int) -> list[Request]:
        request = self._request(found, format, file, line)
        requests = [_checked(one) for one in self._with_prompts(request, found, format)]
        name = found.get("record_id", request.id)
        if name is not None and request.time is not None:  # Exports of one log may overlap.
            asked = [(one.prompt, repr(one.messages[-1:]), one.input_tokens) for one in requests]
            if (call := hash((str(name), request.time, *asked))) in self._calls:
                self._summary.skipped["calls that are logged a second time"] += 1
                return []
            self._calls.add(call)
        self._summary.formats[format.name] += 1
        if "caveat" in found:
            self._summary.caveats[found["caveat"]] += 1
        if found.get("is_reply"):
            self.replies[request.id] += requests
            return []
        return requests

    def _find_format(self, keys: tuple[str, ...]) -> Format | None:
        lowered = {re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", key.strip()).lower() for key in keys}
        lowered |= {key.strip().lower() for key in keys}
        is_mapped = any(steps(self._fields.get(name, ""), keys) for name in _PROMPTS)
        known = (f for f in (*FORMATS, *LAST_RESORTS * (not is_mapped)) if f.matches(lowered))
        return next(known, OPENAI if is_mapped else None)

    def _found(self, entry: Entry, format: Format) -> Record:
        """The user's paths come first, then what the format has worked out, then its paths."""
        found = {name: v for name, v in entry.known.items() if v is not None and name not in self._fields}
        entered: Record = {}
        for name, key, inner in self._lookups(format, tuple(entry.values)):
            if name not in found:
                if inner and key not in entered:
                    entered[key] = parsed(entry.values[key])
                value = value_at(entered[key], inner) if inner else entry.values[key]
                is_text = isinstance(value, str) and name in ("prompt", "output_text")
                if is_text or not is_gap(value):  # A prompt may really be such a word as NULL.
                    found[name] = value
                    if name in ("time", "think_time"):
                        found[f"unit_of_{name}"] = unit_in(inner or key)
        for key in entered:
            if is_cut_short(entered[key]):
                self._summary.caveats[f"their {key} is cut short, so what it holds is left out"] += 1
        self.unmatched.difference_update(found if self.unmatched else ())
        return found

    def _plan(self, format: Format, keys: tuple[str, ...]) -> Lookups:
        field_paths = {**format.paths, **self._fields}
        lookups = [
            (name, *step)
            for name, paths in field_paths.items()
            for path in paths.split("|")
            for step in steps(path, keys)
        ]
        read = {key for _, key, _ in lookups} | {*format.also_reads.split("|"), *BODIES}
        heads = {key: key.partition(".")[0] for key in keys if "." in key}
        read |= {*heads.values(), *(key for key, head in heads.items() if head.lower() in read)}
        self._summary.ignored_fields |= set(keys) - read
        return lookups

    def _request(self, found: Record, format: Format, file: str, line: int) -> Request:
        request = Request(line, file=file, agent=found.get("agent", 0), next_tool=found.get("next_tool"))
        for name in found.keys() & _COUNTS:
            setattr(request, name, parse_count(found[name], name))
        if request.input_tokens is None and "input_part" in found and "input_tokens" not in self._fields:
            request.input_tokens = sum(
                parse_count(found.get(part), "input_tokens") or 0 for part in INPUT_PARTS
            )
        apart = (request.cached_tokens or 0) + (request.written_tokens or 0)
        if request.input_tokens and request.input_tokens < apart:  # So the count leaves them out.
            request.input_tokens += apart
        for name in found.keys() & _NAMES:
            setattr(request, name, identifier(found[name]))
        request.settings = {name: _setting(found[name]) for name in SETTINGS if name in found} or None
        if found.get("is_own_record"):
            request.conversation = request.conversation or f"\0{self._records}"
        if request.output_tokens is None:
            written = found.get("output_text")
            request.output_tokens = (
                parse_count(found.get("else_output"), "max_tokens")
                if written is None
                else token_estimate(str(written))
            )
        unit = self._time_unit or format.time_unit
        think_unit = found.get("unit_of_think_time") or unit
        request.think_time = parse_duration(found.get("think_time"), think_unit, "the think time")
        if request.think_time and not think_unit:
            self._summary.unitless.add("think_time")
        request.duration = parse_duration(found.get("duration"), unit, "the duration")
        if "time" in found:
            stated_unit = self._time_unit or found.get("unit_of_time")
            request.time = self._seconds(found["time"], format, stated_unit)
            if end := found.get("end_time"):
                request.duration = max(0, self._seconds(end, format, stated_unit) - request.time)
        return request

    def _seconds(self, time: Any, format: Format, stated_unit: str | None) -> float:
        """A long trace in a fine unit reaches numbers as large as those that count from 1970."""
        number, is_date = parse_time(time)
        if is_date:
            return number
        if not (evident_unit := unit_since_1970(number)):
            self._counts_from_start.add(format)
        unit = stated_unit or (format.time_unit if format in self._counts_from_start else evident_unit)
        if unit is None:
            self._summary.unitless.add("time")
        return number / UNITS[unit or "s"]

    def _with_prompts(self, request: Request, found: Record, format: Format) -> Iterator[Request]:
        """A list of prompts is several requests."""
        messages, prompt, system = found.get("messages"), found.get("prompt"), _system(found.get("system"))
        tools = tuple(tools_of(parsed(found["tools"], is_prompt=True))) if found.get("tools") else ()
        if "prompt" in self._fields and prompt is not None:
            messages = None
        if messages is None and prompt is not None and (tools or _are_messages(prompt)):
            messages = prompt if _are_messages(prompt) else [{"role": "user", "content": prompt}]
        if messages is not None:
            turns = messages if isinstance(messages, tuple) else turns_of(parsed(messages, is_prompt=True))
            turns = (*turns[:-1], marked_at_end(turns[-1], request.settings))
            opening: list[Message] = [{"role": "system", "content": system}] if system else []
            request.messages, request.tools = (*opening, *turns), tools
            request.adds_turns = bool(found.get("adds_turns") or request.parent)
            request.reply = _reply(parsed(found.get("reply")))
            yield request
        elif prompt is not None:
            texts = prompt if isinstance(prompt, list) and prompt else [prompt]
            if not all(isinstance(text, str) and text for text in texts):
                raise ValueError("the prompt must be text, or a list of texts")
            for text in texts:
                (one := copy(request)).prompt = f"{system} {text}" if system else text
                yield one
        elif found.get("hash_ids"):
            size = self._block_size or parse_count(found.get("block_size"), "block_size") or MOONCAKE_BLOCK
            blocks = parse_blocks(parsed(found["hash_ids"]), size, request.input_tokens)
            scope = str(request.conversation) if found.get("has_own_hashes") else self._scope(request, blocks)
            request.blocks = replace(blocks, scope=scope)
            yield request
        elif request.input_tokens and (format.may_lack_prompts or "input_tokens" in self._fields):
            yield request
        elif format.may_lack_prompts:
            self._summary.caveats["they have neither a prompt nor its length, and are left out"] += 1
        else:
            mapped = "".join(f" at {self._fields[n]}" for n in ("messages", "prompt") if self._fields.get(n))
            raise ValueError(f"there is no prompt{mapped}, nor its length; map a field that has another name")

    def _scope(self, request: Request, blocks: Blocks) -> str:
        """A file that counts both its times and its hashes from 0 starts a trace of its own."""
        if self._hashed_file not in (None, request.file):
            self._traces += request.time == 0 and list(blocks.ids) == list(range(len(blocks.ids)))
        self._hashed_file = request.file
        return f"trace {self._traces}" if self._traces else ""


def _checked(request: Request) -> Request:
    """Marks in place of text would be shared by every prompt, so a redacted request has only its lengths."""
    texts = [turn["content"] for turn in request.messages] or [request.prompt]
    spoken = [turn["content"] for turn in request.messages if turn["role"] != "system"] or [request.prompt]
    is_redacted = any(spoken) and all(_REDACTED.fullmatch(text) for text in spoken if text)
    is_blank = request.messages and not any(texts)
    if is_redacted or is_blank or any(ABRIDGED in text for text in texts):
        if not request.input_tokens:
            raise ValueError("the prompt is redacted or empty, and its length is not logged")
        return replace(request, prompt="", messages=(), tools=(), adds_turns=False)
    for text in (*texts, *request.tools):
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise ValueError("the text is not valid Unicode")
    return request


def _setting(value: Any) -> Any:
    """A table has even a flag or a number as text."""
    is_scalar = isinstance(value, str) and re.fullmatch(r"true|false|-?\d+(\.0)?", value.lower())
    return json.loads(value.lower()) if is_scalar else parsed(value)


@lru_cache(MOST_SHAPES)
def _respellings(names: str, keys: tuple[str, ...]) -> dict[str, str]:
    """Maps each key that is one of these names in another spelling to that name."""
    wanted = {plain(name): name for name in names.split("|") if name and name not in keys}
    return {key: wanted[plain(key)] for key in keys if plain(key) in wanted}


def _are_messages(value: Any) -> bool:
    return value_at(value, "0.role") is not None


def _system(value: Any) -> str:
    parts = parsed(value, is_prompt=True)
    has_blocks = isinstance(parts, list) and (
        value_at(parts, "0.type") == "text" or value_at(parts, "0.text")
    )
    return content_of(parts) if has_blocks else text_of(value)


def _reply(value: Any) -> tuple[Message, ...]:
    if isinstance(value, list) and value:
        return turns_of(value)
    text = value if isinstance(value, str) else as_json(value)
    return ({"role": "assistant", "content": text},) if value else ()
