"""Requests to OpenAI's and Anthropic's APIs, with their replies where those are logged."""

from collections.abc import Iterator
from typing import Any

from sglang_repro.traffic.read.formats.format import (
    FAILED,
    NOT_TEXT,
    Entry,
    Format,
    Record,
    Skipped,
    has_failed,
    parsed,
    value_at,
)
from sglang_repro.traffic.read.values import identifier, parse_count

USAGE = ("usage", "response.usage", "response.body.usage", "result.message.usage")
# Up to this, the `max_tokens` of a bare request is taken for the length of its reply.
LONGEST_MEANT = 256

# The parameters that bear on some engine's cache.
SETTINGS = (
    *("cache_control", "cache_prompt", "id_slot", "prompt_cache_retention", "prompt_cache_options"),
    *("tool_choice", "thinking", "output_config.effort"),
)

PATHS = {
    **{name: f"{name}|extra_body.{name}" for name in SETTINGS},
    "messages": "messages",
    "prompt": "prompt",
    "system": "system|system_prompt|prefix",
    "tools": "tools|functions",
    "time": "timestamp|time|created|created_at|start_time|timestamp_ms|timestamp_us|timestamp_ns",
    "end_time": "end_time",
    "conversation": "conversation_id|session_id",
    "input_tokens": "input_length|input_tokens|prompt_tokens|prompt_tokens_count|input_tokens_count|"
    "usage.prompt_tokens|usage.input_tokens",
    "output_tokens": "output_length|output_tokens|completion_tokens|"
    "output_tokens_count|completion_tokens_count|usage.completion_tokens|usage.output_tokens",
    "cached_tokens": "cached_tokens|response.timings.cache_n",
    "max_tokens": "max_completion_tokens|max_tokens|max_output_tokens",
    "model": "model|response.model",
    "cache_salt": "cache_salt|extra_body.cache_salt",
    "tenant": "tenant|user|metadata.user_id",
    "id": "custom_id",
}
_READS = "usage|response|result|url|method|error|status|status_code"


def usage_in(record: Record) -> dict[str, Any]:
    found = (parsed(value_at(record, path)) for path in USAGE if path.partition(".")[0] in record)
    if (usage := next((one for one in found if isinstance(one, dict)), None)) is None:
        return {}
    read, written = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    if isinstance(inputs := usage.get("input_tokens"), int):  # Anthropic counts reads and writes apart.
        inputs += sum(n for n in (read, written) if isinstance(n, int))
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = value_at(details, "cached_tokens")
    return {
        "input_tokens": usage.get("prompt_tokens", inputs),
        "output_tokens": usage.get("completion_tokens", usage.get("output_tokens")),
        "cached_tokens": read if cached is None else cached,
        "written_tokens": value_at(details, "cache_write_tokens") if written is None else written,
        "long_written_tokens": value_at(usage, "cache_creation.ephemeral_1h_input_tokens"),
    }


def _with_usage(record: Record, **known: Any) -> list[Entry | Skipped]:
    if str(record.get("url")).endswith(("embeddings", "moderations", "count_tokens", "input_tokens")):
        return [NOT_TEXT]
    return [FAILED if has_failed(record) else Entry(record, usage_in(record) | known)]


def _bare(record: Record) -> list[Entry | Skipped]:
    limit = parse_count(record.get("max_completion_tokens") or record.get("max_tokens"), "max_tokens")
    return _with_usage(record, else_output=limit if limit is not None and limit <= LONGEST_MEANT else None)


def _responses(record: Record) -> list[Entry | Skipped]:
    text = record.get("input")
    is_text = text and isinstance(text, str) and not isinstance(parsed(text), list)
    return _with_usage(
        record,
        messages=[{"role": "user", "content": text}] if is_text else None,
        adds_turns=bool(record.get("conversation")),
    )


def _batch_output(record: Record) -> Iterator[Entry | Skipped]:
    usage = usage_in(record)
    failed = FAILED._replace(id=identifier(record.get("custom_id")))
    yield Entry(record, usage | {"is_reply": True}) if usage else failed


BATCH_OUTPUT = Format(
    "Batch API output",
    lambda keys: "custom_id" in keys and keys & {"response", "result"} and not keys & {"body", "params"},
    {"id": "custom_id"},
    _batch_output,
    also_reads=_READS,
    may_lack_prompts=True,
)
RESPONSES = Format(
    "OpenAI Responses",
    lambda keys: (
        "input" in keys
        and "messages" not in keys
        and keys
        & {"model", "instructions", "previous_response_id", "max_output_tokens", "tools", "custom_id"}
    ),
    PATHS
    | {
        "messages": "input",
        "system": "instructions",
        "time": PATHS["time"] + "|response.created_at",
        "conversation": PATHS["conversation"] + "|conversation.id|conversation",
        "id": "custom_id|response.id|id",
        "parent": "previous_response_id",
        "reply": "response.output|output",
    },
    _responses,
    also_reads=_READS,
)
ANTHROPIC = Format(
    "Anthropic Messages", lambda keys: {"messages", "system"} <= keys, PATHS, _with_usage, also_reads=_READS
)
BATCH_INPUT = Format(
    "Batch API input", lambda keys: "custom_id" in keys, PATHS, _with_usage, also_reads=_READS
)
OPENAI = Format(
    "OpenAI requests", lambda keys: keys & {"messages", "prompt"}, PATHS, _bare, also_reads=_READS
)
LENGTHS = Format(
    "Lengths",
    lambda keys: (
        keys & {"input_tokens", "prompt_tokens", "usage.input_tokens", "usage.prompt_tokens"}
        and keys & {"output_tokens", "completion_tokens", "usage.output_tokens", "usage.completion_tokens"}
    ),
    PATHS,
    _with_usage,
    also_reads=_READS,
    may_lack_prompts=True,
)
