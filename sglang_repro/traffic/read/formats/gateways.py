"""What gateways and tracing tools export: LiteLLM, Langfuse, and OpenTelemetry's GenAI spans."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from sglang_repro.traffic.read.formats.apis import COUNTS, SETTINGS
from sglang_repro.traffic.read.formats.format import (
    FAILED,
    NOT_TEXT,
    Entry,
    Format,
    Record,
    Skipped,
    objects,
    parsed,
    reached_no_model,
    value_at,
)
from sglang_repro.traffic.read.values import is_gap, parse_count

_GENERATES = re.compile(
    r"(?!a?(get|delete|cancel|list)_).*(completion|responses|messages|generate_content).*"
)
_SPAN_LEVELS = ("resourceSpans", "scopeSpans", "spans")
_GEN_AI = re.compile(r"[\w.]*gen_ai\.[\w.]+")
_NUMBERED = re.compile(r"(?:gen_ai\.prompt|llm\.request\.functions)\.\d+\..+")


def _prompt_fields(value: Any, text_is_turn: bool = False) -> dict[str, Any]:
    """What a call was given: a text, its messages, or all its arguments."""
    if not (given := parsed(value, is_prompt=True)):
        return {}
    if isinstance(given, list) and all(isinstance(one, dict) for one in given):
        # LangChain's integration lists the tools on offer among the messages.
        tools = [
            one["content"] for one in given if one.get("role") == "tool" and value_at(one, "content.function")
        ]
        return {"messages": [one for one in given if one.get("content") not in tools], "tools": tools or None}
    if not isinstance(given, dict):
        return {"messages": [{"role": "user", "content": value}]} if text_is_turn else {"prompt": value}
    if "role" in given:
        return {"messages": [given]}
    if (inner := given.get("messages") or given.get("input") or given.get("prompt")) is None:
        return {}
    return _prompt_fields(inner, text_is_turn) | {
        "system": given.get("system") or given.get("instructions"),
        "tools": given.get("tools") or given.get("functions"),
        "parent": given.get("previous_response_id"),
    }


def _litellm(record: Record) -> Iterator[Entry | Skipped]:
    """Its logging payload, or a row of its spend table, which has the request's body in place of messages."""
    kind = str(record.get("call_type") or "completion")
    if skipped := reached_no_model(record) if _GENERATES.fullmatch(kind) else NOT_TEXT:
        yield skipped
        return
    body = record.get("proxy_server_request") or value_at(record, "metadata.proxy_server_request")
    logged, sent = (_prompt_fields(one, "responses" in kind) for one in (record.get("messages"), body))
    fields = logged | {"tools": logged.get("tools") or sent.get("tools")} if logged else sent

    def setting(name: str) -> Any:
        places = record.get("model_parameters"), body, record.get("response")
        return next(filter(None, (value_at(place, name) for place in places)), None)

    if conversation := setting("conversation"):
        fields |= {"conversation": value_at(conversation, "id") or conversation, "adds_turns": True}
    own = value_at(record, "response.id") or record.get("id") or record.get("request_id")
    parent = fields.get("parent") or setting("previous_response_id")
    yield Entry(record, fields | {"id": _response_id(own), "parent": _response_id(parent)})


def _response_id(name: Any) -> Any:
    """LiteLLM wraps the provider's id in one of its own, and logs now the one and now the other."""
    with suppress(ValueError):
        if (wrapped := base64.b64decode(str(name).removeprefix("resp_") + "==")).startswith(b"litellm:"):
            return wrapped.decode().rpartition("response_id:")[2]
    return name


def _defined_tools(definitions: Any) -> list[Record] | None:
    """Langfuse maps each tool's name to JSON text, in which the parameters are JSON text again."""
    if not isinstance(definitions, dict):
        return definitions or None
    described = objects(list(map(parsed, definitions.values())), "tool_definitions")
    return [
        {"name": name} | {key: parsed(value) for key, value in tool.items() if value}
        for name, tool in zip(definitions, described, strict=True)
    ] or None


def _langfuse(record: Record) -> Iterator[Entry | Skipped]:
    usage = parsed(record.get("usage_details"))
    counts = usage if isinstance(usage, dict) else {}

    def total(pattern: str) -> int | None:
        """Its kinds of usage do not overlap: `input` leaves out `input_cached_tokens`."""
        found = [
            parse_count(n, name) or 0
            for name, n in counts.items()
            if re.search(pattern, name) and not isinstance(n, dict) and not is_gap(n)
        ]
        return sum(found) if found else None

    if str(record.get("type")).strip().upper() != "GENERATION":
        yield Skipped("rows that are no generations")
    elif skipped := reached_no_model(record):
        yield skipped
    elif "embed" in str(record.get("provided_model_name") or record.get("model")):
        yield NOT_TEXT
    else:
        fields = _prompt_fields(record.get("input"))
        lengths = {"input_tokens": total("input|^prompt"), "output_tokens": total("output|^completion")}
        tools = fields.get("tools") or _defined_tools(parsed(record.get("tool_definitions")))
        cache = {
            "cached_tokens": total("cached|cache_read"),
            "written_tokens": total("cache_(creation|write)|ephemeral"),
            "long_written_tokens": total("_1h"),
        }
        yield Entry(record, fields | lengths | cache | {"tools": tools})


def _otlp_value(value: Any) -> Any:
    kinds = value.items() if isinstance(value, dict) else ()
    kind, inner = next((one for one in kinds if one[1] is not None), (None, None))
    if kind == "arrayValue":
        return list(map(_otlp_value, value_at(inner, "values") or ()))
    return _attributes(value_at(inner, "values")) if kind == "kvlistValue" else inner


def _attributes(listed: Any) -> Record:
    if isinstance(listed := parsed(listed), dict):  # As SDKs print them.
        return listed
    return {str(one.get("key")): _otlp_value(one.get("value")) for one in objects(listed or [], "attributes")}


def _numbered(attributes: Record, prefix: str) -> list[Record]:
    """Earlier conventions gave each message attributes of its own, as in `gen_ai.prompt.0.role`."""
    items: dict[int, Record] = {}
    for key, value in attributes.items():
        if found := re.fullmatch(re.escape(prefix) + r"\.(\d+)\.(.+)", key):
            items.setdefault(int(found[1]), {})[found[2]] = value
    return [item | {"tool_calls": _numbered(item, "tool_calls")} for _, item in sorted(items.items())]


def _messages_in(events: list[Record]) -> Iterator[Record]:
    """Some earlier conventions gave each message an event of its own."""
    for event in events:
        if named := re.fullmatch(r"gen_ai\.(system|user|assistant|tool)\.message", str(event.get("name"))):
            message = _attributes(event.get("attributes"))
            message = message | _attributes(message.get("gen_ai.event.content"))
            calls = {"tool_calls": parsed(message.get("tool_calls")), "tool_call_id": message.get("id")}
            yield {"role": named[1], "content": message.get("content"), **calls}


def _otel(record: Record) -> Iterator[Entry | Skipped]:
    spans = [record]
    for level in dropwhile(lambda level: level not in record, _SPAN_LEVELS):
        spans = [inner for outer in spans for inner in objects(outer.get(level, []), level)]
    for span in spans:
        flat = {k.removeprefix("attributes."): v for k, v in span.items() if "gen_ai." in k and v is not None}
        attributes = flat | _attributes(span.get("attributes"))
        events = objects(parsed(span.get("events")) or [], "events")
        for event in events:
            attributes = _attributes(event.get("attributes")) | attributes
        is_call = any(key.startswith("gen_ai.") for key in attributes)
        operation = attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type", "chat")
        if not is_call or operation not in ("chat", "text_completion", "completion", "generate_content"):
            yield Skipped("spans that are no calls of a model")
        elif (
            re.fullmatch("2|.*ERROR", str(value_at(span, "status.code")).upper())
            or "error.type" in attributes
        ):
            yield FAILED
        elif skipped := reached_no_model(span):
            yield skipped
        else:
            tools = [
                {key: parsed(value) for key, value in tool.items() if key != "tool_calls"}
                for tool in _numbered(attributes, "llm.request.functions")
            ]
            messages = _numbered(attributes, "gen_ai.prompt") or list(_messages_in(events))
            has_text = any(message.get("content") for message in messages)
            known = {"messages": messages if has_text else None, "tools": tools or None}
            named = {key: value for key, value in attributes.items() if not _NUMBERED.fullmatch(key)}
            yield Entry(span | named | {"attributes": attributes}, known)


def _settings_in(*places: str) -> dict[str, str]:
    names = (*SETTINGS, "cache_salt")
    return {name: "|".join(f"{at}.{name}|{at}.extra_body.{name}" for at in places) for name in names}


LITELLM = Format(
    "LiteLLM",
    lambda keys: (
        ("starttime" in keys and keys & {"call_type", "model_parameters", "messages"})
        or {"start_time", "call_type"} <= keys
    ),
    {
        **_settings_in("model_parameters", "proxy_server_request"),
        "system": "model_parameters.system|model_parameters.instructions|system",
        "tools": "model_parameters.tools|model_parameters.functions|tools",
        "time": "startTime",
        "end_time": "endTime",
        "conversation": "session_id|conversation_id",
        "trace_id": "trace_id",
        **COUNTS,
        "max_tokens": "model_parameters.max_completion_tokens|model_parameters.max_tokens",
        "model": "model",
        "tenant": "metadata.user_api_key_team_id|team_id|end_user",
        "reply": "response.output",
    },
    _litellm,
    also_reads="messages|proxy_server_request|response|call_type|status|cache_hit|id|request_id",
    may_lack_prompts=True,
)
LANGFUSE = Format(
    "Langfuse",
    lambda keys: (
        (
            ("type" in keys and keys & {"trace_id", "traceid"} and keys & {"start_time", "starttime"})
            or (
                {"project_id", "timestamp"} <= keys
                and keys & {"bookmarked", "data_type", "environment", "tags"}
            )
        )
        and not keys & {"messages", "prompt"}
    ),
    {
        **_settings_in("model_parameters", "input"),
        "tools": "model_parameters.tools",
        "record_id": "id",
        "time": "start_time",
        "end_time": "end_time",
        "conversation": "session_id",
        "trace_id": "trace_id",
        "input_tokens": "usage.input",
        "output_tokens": "usage.output",
        "max_tokens": "model_parameters.max_tokens",
        "model": "provided_model_name|model",
        "tenant": "user_id",
        "parent": "model_parameters.previous_response_id",
    },
    _langfuse,
    also_reads="type|level|input|usage_details|tool_definitions|provided_model_name",
    may_lack_prompts=True,
)
OPENTELEMETRY = Format(
    "OpenTelemetry",
    lambda keys: (
        keys & {"resourcespans", "scopespans"}
        or ("attributes" in keys and keys & {"spanid", "span_id", "context"})
    ),
    {
        "messages": "gen_ai.input.messages",
        "prompt": "gen_ai.prompt",
        "system": "gen_ai.system_instructions",
        "tools": "gen_ai.tool.definitions",
        "record_id": "span_id|context.span_id",
        "time": "startTimeUnixNano|start_time",
        "end_time": "endTimeUnixNano|end_time",
        "conversation": "gen_ai.conversation.id|session.id",
        "trace_id": "trace_id|context.trace_id",
        "input_tokens": "gen_ai.usage.input_tokens|gen_ai.usage.prompt_tokens",
        "output_tokens": "gen_ai.usage.output_tokens|gen_ai.usage.completion_tokens",
        "cached_tokens": "gen_ai.usage.cache_read.input_tokens|gen_ai.usage.cache_read_input_tokens",
        "written_tokens": "gen_ai.usage.cache_creation.input_tokens|gen_ai.usage.cache_creation_input_tokens",
        "max_tokens": "gen_ai.request.max_tokens",
        "model": "gen_ai.request.model",
        "tenant": "user.id",
    },
    _otel,
    time_unit="ns",
    also_reads="attributes|events|status|status_code|gen_ai.operation.name",
    may_lack_prompts=True,
)
BARE_SPANS = replace(
    OPENTELEMETRY,
    matches=lambda keys: keys & {"attributes", "spans"} or any(map(_GEN_AI.fullmatch, keys)),
)
