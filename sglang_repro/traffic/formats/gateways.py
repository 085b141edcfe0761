"""What gateways and tracing tools export: LiteLLM, Langfuse, and OpenTelemetry's GenAI spans."""

import re
from collections.abc import Iterator
from typing import Any

from sglang_repro.traffic.formats.apis import usage_in
from sglang_repro.traffic.formats.format import Entry, Format, Record, Skipped, at, objects, parsed
from sglang_repro.traffic.values import count

REDACTED = "redacted-by-litellm"
NOT_TEXT, FAILED = Skipped("calls that generate no text"), Skipped("failed calls")
_NUMBERED = re.compile(r"(?:gen_ai\.prompt|llm\.request\.functions)\.\d+\..+")


def _asked(value: Any) -> dict[str, Any]:
    """What a call was given: a text, its messages, or all its arguments."""
    given: Any = parsed(value)
    if isinstance(given, list) and given and all(isinstance(one, dict) for one in given):
        # LangChain's integration lists the tools on offer among the messages.
        tools = [one["content"] for one in given if one.get("role") == "tool" and at(one, "content.function")]
        return {"messages": [one for one in given if one.get("content") not in tools], "tools": tools or None}
    if not isinstance(given, dict):
        return {"prompt": value or None}
    if "role" in given:
        return {"messages": [given]}
    if (inner := given.get("messages") or given.get("input") or given.get("prompt")) is None:
        return {}
    system = given.get("system") or given.get("instructions")
    return _asked(inner) | {"system": system, "tools": given.get("tools") or given.get("functions")}


def _litellm(record: Record) -> Iterator[Entry | Skipped]:
    if not re.search("completion|responses|messages", str(record.get("call_type", "completion"))):
        yield NOT_TEXT
    elif record.get("status") == "failure":
        yield FAILED
    elif record.get("cache_hit") is True:
        yield Skipped("calls that LiteLLM answered from its own cache")
    else:
        messages = record.get("messages")
        is_redacted = REDACTED in (messages, at(messages, "0.content"))
        yield Entry(record, usage_in(record) | ({} if is_redacted else _asked(messages)))


def _langfuse(record: Record) -> Iterator[Entry | Skipped]:
    usage = parsed(record.get("usage_details") or record.get("usageDetails"))
    counts = usage if isinstance(usage, dict) else {}

    def total(pattern: str) -> int | None:
        """Its kinds of usage do not overlap: `input` leaves out `input_cached_tokens`."""
        found = [
            count(n, name) or 0
            for name, n in counts.items()
            if re.search(pattern, name) and not isinstance(n, dict | None)
        ]
        return sum(found) if found else None

    if record.get("type") != "GENERATION":
        yield Skipped("rows that are no generations")
    elif record.get("level") == "ERROR":
        yield FAILED
    else:
        lengths = {"input_tokens": total("input|^prompt"), "output_tokens": total("output|^completion")}
        yield Entry(
            record, _asked(record.get("input")) | lengths | {"cached_tokens": total("cached|cache_read")}
        )


def _otlp_value(value: Any) -> Any:
    if not isinstance(value, dict) or not value:
        return None
    kind, inner = next(iter(value.items()))
    if kind == "arrayValue":
        return list(map(_otlp_value, at(inner, "values") or ()))
    return _attributes(at(inner, "values")) if kind == "kvlistValue" else inner


def _attributes(listed: Any) -> Record:
    if isinstance(listed, dict):  # As SDKs print them.
        return listed
    return {str(one.get("key")): _otlp_value(one.get("value")) for one in objects(listed or [], "attributes")}


def _numbered(attributes: Record, prefix: str) -> list[Record]:
    """Earlier conventions gave each message attributes of its own, as in `gen_ai.prompt.0.role`."""
    items: dict[int, Record] = {}
    for key, value in attributes.items():
        if found := re.fullmatch(re.escape(prefix) + r"\.(\d+)\.(.+)", key):
            items.setdefault(int(found[1]), {})[found[2]] = value
    return [item | {"tool_calls": _numbered(item, "tool_calls")} for _, item in sorted(items.items())]


def _otel(record: Record) -> Iterator[Entry | Skipped]:
    spans = [record]
    for level in ("resourceSpans", "scopeSpans", "spans") if "resourceSpans" in record else ():
        spans = [inner for outer in spans for inner in objects(outer.get(level, []), level)]
    for span in spans:
        attributes = _attributes(span.get("attributes"))
        for event in objects(span.get("events") or [], "events"):
            attributes = _attributes(event.get("attributes")) | attributes
        is_call = any(key.startswith("gen_ai.") for key in attributes)
        operation = attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type", "chat")
        if not is_call or operation not in ("chat", "text_completion", "completion", "generate_content"):
            yield Skipped("spans that are no calls of a model")
        elif at(span, "status.code") in (2, "STATUS_CODE_ERROR") or "error.type" in attributes:
            yield FAILED
        else:
            tools = [
                {key: parsed(value) for key, value in tool.items() if key != "tool_calls"}
                for tool in _numbered(attributes, "llm.request.functions")
            ]
            known = {"messages": _numbered(attributes, "gen_ai.prompt") or None, "tools": tools or None}
            named = {key: value for key, value in attributes.items() if not _NUMBERED.fullmatch(key)}
            yield Entry(span | named | {"attributes": attributes}, known)


LITELLM = Format(
    "LiteLLM",
    lambda keys: "starttime" in keys and keys & {"call_type", "model_parameters", "messages"},
    {
        "system": "model_parameters.system|model_parameters.instructions|system",
        "tools": "model_parameters.tools|model_parameters.functions|tools",
        "time": "startTime",
        "end_time": "endTime",
        "conversation": "session_id|conversation_id",
        "trace_id": "trace_id",
        "input_tokens": "prompt_tokens",
        "output_tokens": "completion_tokens",
        "max_tokens": "model_parameters.max_completion_tokens|model_parameters.max_tokens",
        "model": "model",
        "cache_salt": "model_parameters.cache_salt|model_parameters.extra_body.cache_salt",
        "tenant": "metadata.user_api_key_team_id|end_user",
    },
    _litellm,
    time_unit="s",
    also_reads="messages|response|call_type|status|cache_hit",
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
        "tools": "model_parameters.tools|modelParameters.tools",
        "time": "start_time|startTime",
        "end_time": "end_time|endTime",
        "conversation": "session_id|sessionId",
        "trace_id": "trace_id|traceId",
        "input_tokens": "usage.input",
        "output_tokens": "usage.output",
        "max_tokens": "model_parameters.max_tokens|modelParameters.max_tokens",
        "model": "provided_model_name|providedModelName|model",
        "tenant": "user_id|userId",
    },
    _langfuse,
    also_reads="type|level|input|usage_details|usageDetails",
    may_lack_prompts=True,
)
OPENTELEMETRY = Format(
    "OpenTelemetry",
    lambda keys: (
        "resourcespans" in keys or ("attributes" in keys and keys & {"spanid", "span_id", "context"})
    ),
    {
        "messages": "gen_ai.input.messages",
        "prompt": "gen_ai.prompt",
        "system": "gen_ai.system_instructions",
        "tools": "gen_ai.tool.definitions",
        "time": "startTimeUnixNano|start_time",
        "end_time": "endTimeUnixNano|end_time",
        "conversation": "gen_ai.conversation.id|session.id",
        "trace_id": "traceId|trace_id|context.trace_id",
        "input_tokens": "gen_ai.usage.input_tokens|gen_ai.usage.prompt_tokens",
        "output_tokens": "gen_ai.usage.output_tokens|gen_ai.usage.completion_tokens",
        "cached_tokens": "gen_ai.usage.cache_read.input_tokens|gen_ai.usage.cache_read_input_tokens",
        "max_tokens": "gen_ai.request.max_tokens",
        "model": "gen_ai.request.model",
        "tenant": "user.id",
    },
    _otel,
    time_unit="ns",
    also_reads="attributes|events|status|gen_ai.operation.name",
    may_lack_prompts=True,
)
