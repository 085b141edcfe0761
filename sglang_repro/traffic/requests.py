"""What one record of a log asks of a model, in any of the formats that docs/traffic.md lists."""

import json
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from sglang_repro.protocol import Message
from sglang_repro.traffic.filler import token_estimate, words

# For each field, where it is looked for: in the record, and in its request's body.
FIELDS = {
    "messages": ("messages",),
    "prompt": ("prompt",),
    "tools": ("tools", "functions"),
    "time": ("timestamp", "time", "created", "created_at"),
    "conversation": ("conversation_id", "session_id"),
    "output_tokens": (
        "usage.completion_tokens",
        "response.usage.completion_tokens",
        "output_length",
        "output_tokens",
        "completion_tokens",
        "max_completion_tokens",
        "max_tokens",
    ),
    "hash_ids": ("hash_ids",),
    "input_tokens": ("input_length",),
}
BODIES = ("body", "request")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "tool", "function", "observation"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "function_call"], "assistant"),
}
BLOCK_TOKENS, MAX_BLOCKS = 512, 4096
MILLISECONDS_FROM = 1e11  # No time in seconds since 1970 is this large.


@dataclass(frozen=True)
class Request:
    line: int
    prompt: str = ""
    messages: tuple[Message, ...] = ()
    blocks: tuple[tuple[str, int], ...] = ()
    """In place of text: each block's hash, and its length in tokens."""
    output_tokens: int | None = None
    time: float | None = None
    conversation: str | None = None

    def text_of_blocks(self) -> str:
        """Equal hashes give equal words, each one token in the common tokenizers."""
        return "".join(f" {words(random.Random(name), length)}" for name, length in self.blocks)


def check_fields(fields: Mapping[str, str]) -> None:
    if not isinstance(fields, Mapping):
        raise ValueError(f"fields must map names to paths, not {fields!r}")
    for name in fields.keys() - FIELDS.keys():
        raise ValueError(f"there is no field {name!r} to map; there are {', '.join(FIELDS)}")


def requests_in(record: Any, number: int, line: int, fields: Mapping[str, str]) -> Iterator[Request]:
    if not isinstance(record, dict):
        raise ValueError("expected a JSON object")
    for name in BODIES:
        if isinstance(body := record.get(name), str) and body.startswith("{"):  # Some proxies log it as text.
            record = record | {name: json.loads(body)}

    def field(name: str) -> Any:
        places = [f"{body}{path}" for path in FIELDS[name] for body in ("", *(f"{b}." for b in BODIES))]
        found = (_at(record, path) for path in ([str(fields[name])] if name in fields else places))
        return next((value for value in found if value is not None), None)

    conversation, hashes, prompt = field("conversation"), field("hash_ids"), field("prompt")
    base = Request(
        line,
        output_tokens=_count(field("output_tokens"), "the output's length"),
        time=_seconds(field("time"), are_milliseconds=hashes is not None),
        conversation=None if conversation is None else f"id {conversation}",
    )
    if (messages := field("messages")) is not None:
        yield replace(base, messages=_with_tools(_turns(messages, "role", "content"), field("tools")))
    elif prompt is not None:
        texts = prompt if isinstance(prompt, list) and prompt else [prompt]
        if not all(isinstance(text, str) and text for text in texts):
            raise ValueError("the prompt must be text, or a list of texts")
        yield from (replace(base, prompt=text) for text in texts)
    elif hashes is not None:
        yield replace(base, blocks=_blocks(hashes, _count(field("input_tokens"), "the input's length")))
    elif "conversations" in record:
        turns = _turns(record["conversations"], "from", "value") if record["conversations"] else ()
        for at, turn in enumerate(turns):
            is_asked = at and turns[at - 1]["role"] == "user"
            if turn["role"] == "assistant" and is_asked:
                length = token_estimate(turn["content"])
                yield replace(
                    base, messages=turns[:at], output_tokens=length, conversation=f"record {number}"
                )
    else:
        raise ValueError(
            "expected messages, prompt, hash_ids or conversations; map a field that has another name"
        )


def _at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _turns(messages: Any, role_key: str, content_key: str) -> tuple[Message, ...]:
    if not isinstance(messages, list) or not messages or not all(isinstance(one, dict) for one in messages):
        raise ValueError(
            f"the messages must be a list of objects, each with {role_key!r} and {content_key!r}"
        )
    turns = []
    for message in messages:
        if (role := ROLES.get(str(message.get(role_key)).strip(" .").lower())) is None:
            raise ValueError(f"a message's {role_key!r} must be one of {', '.join(ROLES)}")
        calls = message.get("tool_calls") or message.get("function_call")
        if content_key not in message and not calls:
            raise ValueError(f"a message has no {content_key!r}")
        parts = [_text(message.get(content_key)), _as_json(calls) if calls else ""]
        turns.append({"role": role, "content": "\n".join(filter(None, parts))})
    return tuple(turns)


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return str(content["text"])
    kind = content.get("type") if isinstance(content, dict) else type(content).__name__
    raise ValueError(f"a message's content must be text or parts of text, not {str(kind)[:20]}")


def _with_tools(turns: tuple[Message, ...], tools: Any) -> tuple[Message, ...]:
    """As text after the system prompt, in the logged order, so that every system gets the same prompt."""
    if not tools:
        return turns
    has_system = turns[0]["role"] == "system"
    lines = [turns[0]["content"]] * has_system + list(
        map(_as_json, tools if isinstance(tools, list) else [tools])
    )
    return {"role": "system", "content": "\n".join(lines)}, *turns[has_system:]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _blocks(hashes: Any, tokens: int | None) -> tuple[tuple[str, int], ...]:
    if not isinstance(hashes, list) or not 0 < len(hashes) <= MAX_BLOCKS:
        raise ValueError(f"hash_ids must be a list of 1 to {MAX_BLOCKS} hashes")
    last = BLOCK_TOKENS if tokens is None else tokens - BLOCK_TOKENS * (len(hashes) - 1)
    if not 0 < last <= 2 * BLOCK_TOKENS:
        raise ValueError(f"{len(hashes)} blocks of {BLOCK_TOKENS} tokens do not make an input of {tokens}")
    return tuple(zip(map(str, hashes), [BLOCK_TOKENS] * (len(hashes) - 1) + [last], strict=True))


def _count(value: Any, what: str) -> int | None:
    if value is not None and not str(value).strip().removesuffix(".0").isdecimal():
        raise ValueError(f"{what} must be a whole number")
    return None if value is None else int(float(value))


def _seconds(value: Any, *, are_milliseconds: bool) -> float | None:
    if value is None:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        try:
            moment = datetime.fromisoformat(str(value))
        except ValueError:
            raise ValueError("the time must be a number, or a date and time in ISO 8601") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not math.isfinite(number):
        raise ValueError("the time must be finite")
    return number / 1000 if are_milliseconds or number >= MILLISECONDS_FROM else number
