"""Requests to OpenAI's and Anthropic's APIs, with their replies where those are logged."""

from collections.abc import Set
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
    steps,
    value_at,
)
from sglang_repro.traffic.read.values import identifier, parse_count

USAGE = ("usage", "response.usage", "response.body.usage", "result.message.usage", "metadata.usage_object")
# Up to this, the `max_tokens` of a bare request is taken for the length of its reply.
LONGEST_MEANT = 256

# The parameters that bear on some engine's cache.
SETTINGS = (
    *("cache_control", "cache_prompt", "id_slot", "prompt_cache_retention", "prompt_cache_options"),
    *("tool_choice", "thinking", "output_config.effort"),
)


def _usage(*names: str) -> str:
    """The paths of a count: in a reply's usage, or else in a column of its own."""
    return "|".join([*(f"{place}.{name}" for place in USAGE for name in names), *names])


# Anthropic counts reads and writes apart. Where `prompt_tokens` or its like is not logged, it is their sum.
INPUT_PARTS = {
    "input_part": _usage("input_tokens"),
    "read_part": _usage("cache_read_input_tokens"),
    "written_part": _usage("cache_creation_input_tokens"),
}
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
COUNTS = INPUT_PARTS | {
    "input_tokens": _usage("prompt_tokens") + "|input_length|prompt_tokens_count|input_tokens_count",
    "output_tokens": _usage("completion_tokens", "output_tokens")
    + "|output_length|output_tokens_count|completion_tokens_count",
    "cached_tokens": _usage(*(f"{at}.cached_tokens" for at in _DETAILS), "cache_read_input_tokens")
    + "|cached_tokens|response.timings.cache_n",
    "written_tokens": _usage("cache_creation_input_tokens", *(f"{at}.cache_write_tokens" for at in _DETAILS)),
    "long_written_tokens": _usage("cache_creation.ephemeral_1h_input_tokens"),
}
PATHS = COUNTS | {
    **{name: f"{name}|extra_body.{name}" for name in SETTINGS},
    "messages": "messages",
    "prompt": "prompt",
    "system": "system|system_prompt|prefix",
    "tools": "tools|functions",
    "time": "timestamp|time|created|created_at|start_time|timestamp_ms|timestamp_us|timestamp_ns|"
    "response.created|response.created_at",
    "end_time": "end_time",
    "conversation": "conversation_id|session_id",
    "max_tokens": "max_completion_tokens|max_tokens|max_output_tokens",
    "model": "model|response.model",
    "cache_salt": "cache_salt|extra_body.cache_salt",
    "tenant": "tenant|user|metadata.user_id",
    "id": "custom_id",
}
_INPUTS = _usage("input_tokens", "prompt_tokens").split("|")
_OUTPUTS = _usage("output_tokens", "completion_tokens").split("|")
_READS = "response|result|url|method|error|status|status_code"


def _has_one(paths: list[str], keys: Set[str]) -> bool:
    """Whether a key is the whole of one of the paths."""
    return any(rest is None for path in paths for _, rest in steps(path, tuple(keys)))


def _answered(record: Record, **known: Any) -> list[Entry | Skipped]:
    if str(record.get("url")).endswith(("embeddings", "moderations", "count_tokens", "input_tokens")):
        return [NOT_TEXT]
    return [FAILED if has_failed(record) else Entry(record, known)]


def _bare(record: Record) -> list[Entry | Skipped]:
    limit = parse_count(record.get("max_completion_tokens") or record.get("max_tokens"), "max_tokens")
    return _answered(record, else_output=limit if limit is not None and limit <= LONGEST_MEANT else None)


def _responses(record: Record) -> list[Entry | Skipped]:
    text = record.get("input")
    is_text = text and isinstance(text, str) and not isinstance(parsed(text, is_prompt=True), list)
    return _answered(
        record,
        messages=[{"role": "user", "content": text}] if is_text else None,
        adds_turns=bool(record.get("conversation")),
    )


def _batch_output(record: Record) -> list[Entry | Skipped]:
    if any(value_at(record, place) for place in USAGE):
        return [Entry(record, {"is_reply": True})]
    return [FAILED._replace(id=identifier(record.get("custom_id")))]


BATCH_OUTPUT = Format(
    "Batch API output",
    lambda keys: "custom_id" in keys and keys & {"response", "result"} and not keys & {"body", "params"},
    COUNTS | {"id": "custom_id"},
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
        "conversation": PATHS["conversation"] + "|conversation.id|conversation",
        "id": "custom_id|response.id|id",
        "parent": "previous_response_id",
        "reply": "response.output|output",
    },
    _responses,
    also_reads=_READS,
)
ANTHROPIC = Format(
    "Anthropic Messages", lambda keys: {"messages", "system"} <= keys, PATHS, _answered, also_reads=_READS
)
BATCH_INPUT = Format("Batch API input", lambda keys: "custom_id" in keys, PATHS, _answered, also_reads=_READS)
OPENAI = Format(
    "OpenAI requests", lambda keys: keys & {"messages", "prompt"}, PATHS, _bare, also_reads=_READS
)
LENGTHS = Format(
    "Lengths",
    lambda keys: "usage" in keys or (_has_one(_INPUTS, keys) and _has_one(_OUTPUTS, keys)),
    PATHS,
    lambda record: _answered(record, is_reply=bool(record.keys() & {"choices", "stop_reason", "output"})),
    also_reads=_READS,
    may_lack_prompts=True,
)
