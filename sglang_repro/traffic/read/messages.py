"""Messages and tools as any API writes them, into the shapes of OpenAI's chat API with text for content."""

import base64
import io
import json
import random
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from sglang_repro.protocol import Message
from sglang_repro.traffic.layout.synthetic_text import words
from sglang_repro.traffic.requests import Content, blocks_of

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "observation"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "function_call", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function"], "tool"),
}
THINKING = re.compile(r"<(think|thinking|reasoning|thought)>.*?</\1>\s*", re.DOTALL)
_CALL = re.compile(r".*(tool_use|[-_]call)")
_RESULT = re.compile(r".*(tool[-_]result|_call_(output|response))")
_PART = re.compile(r"text$|image|^search_result$")
# Anthropic's rule, since a larger image is scaled down. One whose size is unknown counts as the largest.
PIXELS_A_TOKEN, MOST_IMAGE_TOKENS = 750, 1600

Turn = dict[str, Any]
Block = tuple[Any, str | None]
"""A text or a tool call, and the `ttl` of its breakpoint."""
as_json = json.JSONEncoder(ensure_ascii=False).encode


def turns_of(messages: Any) -> tuple[Message, ...]:
    if not messages:
        raise ValueError("the prompt is empty")
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise ValueError("the messages must be a list of objects, each with 'role' and 'content'")
    turns: list[Turn] = []
    is_open = False  # The Responses API lists one reply's thinking, text and calls as items of their own.
    for message in messages:
        role, is_item = message.get("role"), "role" not in message and "type" in message
        if len(message) == 2 and role in ("system", "user", "assistant") and _is_text(message, "content"):
            found = [message]
        else:
            found = _turns("assistant", [message]) if is_item else _turns(*_role_and_parts(message))
            found[-1] = dict(marked_at_end(found[-1], message))
        for turn in found:
            if turns and (is_open or is_item) and turns[-1]["role"] == turn["role"] == "assistant":
                (texts, calls), (more_texts, more_calls) = _blocks(turns.pop()), _blocks(turn)
                turn = _turn("assistant", texts + more_texts, calls + more_calls)
            turns.append(turn)
        is_open = is_item
    return tuple(turns)


def content_of(parts: Sequence[Any]) -> str:
    return _content([(text_of(part), _mark(part)) for part in parts])


def marked_at_end(turn: Message, holder: Any) -> Message:
    """Moves the breakpoint of `holder`, a whole message or request, to the turn's last block."""
    if (ttl := _mark(holder)) is None or not any(blocks := _blocks(turn)):
        return turn
    last = blocks[1] or blocks[0]
    last[-1] = last[-1][0], ttl
    return {**turn, "content": _content(*blocks)}


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(text_of, content))
    kind = content.get("type") if isinstance(content, dict) else type(content).__name__
    for key in ("text", "refusal", *["content"] * (kind == "text")):
        if isinstance(content, dict) and _is_text(content, key):
            return str(content[key])
    if kind in ("image", "image_url", "input_image") and (image := _source(content)):
        return _image_words(image)
    if kind == "document" and _kind(source := content.get("source")) in ("text", "content"):
        return text_of(_first(source, "data", "content"))
    if kind == "search_result":
        return text_of([content.get(key) for key in ("source", "title", "content")])
    if kind == "text":
        raise ValueError("a part of type text has no text")
    raise ValueError(f"a message's content must be text or parts of text, not {ascii(str(kind)[:20])[1:-1]}")


def stable_content(turn: Message) -> tuple[str, str, str]:
    """What is left of a message if its reasoning is stripped."""
    text = turn["content"]
    if turn["role"] == "assistant" and "</" in text:
        text = THINKING.sub("", text)
    return turn["role"], text.strip(), str(turn.get("tool_calls", ""))


def tools_of(tools: Any) -> Iterator[str]:
    """Keys keep their logged order, since that is part of the prompt."""
    for tool in tools if isinstance(tools, list) else [tools]:
        if not isinstance(tool, dict):
            raise ValueError("the tools must be a list of objects")
        plain = {key: value for key, value in tool.items() if key != "cache_control"}
        if not isinstance(tool.get("function"), dict):
            function = {"parameters" if key == "input_schema" else key: value for key, value in plain.items()}
            function.setdefault("name", function.pop("type", None))  # A vendor's own tool has only a type.
            plain = {"type": "function", "function": function}
        yield _content([(as_json(plain), _mark(tool))])


def _mark(holder: Any) -> str | None:
    control = _first(holder, "cache_control", "prompt_cache_breakpoint") if isinstance(holder, dict) else None
    return str(control.get("ttl") or "5m") if isinstance(control, dict) else None


def _source(part: Any) -> str:
    """An image's data, address or id."""
    while isinstance(part, dict):
        part = _first(part, "source", "image_url", "image", "data", "url", "file_id")
    return part if isinstance(part, str) else ""


@lru_cache(64)
def _image_words(source: str) -> str:
    """Synthetic words in place of an image: one for each of its tokens, and the same for equal images."""
    from PIL import Image

    try:
        width, height = Image.open(io.BytesIO(base64.b64decode(source.rpartition("base64,")[2]))).size
        tokens = min(-(-width * height // PIXELS_A_TOKEN), MOST_IMAGE_TOKENS)
    except (ValueError, OSError, Image.DecompressionBombError):
        tokens = MOST_IMAGE_TOKENS
    return words(random.Random(ascii(source)), tokens)


def _is_text(holder: dict[str, Any], key: str) -> bool:
    return isinstance(holder.get(key), str)


def _first(holder: dict[str, Any], *keys: str) -> Any:
    return next((holder[key] for key in keys if holder.get(key) is not None), None)


def _role_and_parts(message: dict[str, Any]) -> tuple[str, list[Any]]:
    if (role := ROLES.get(str(_first(message, "role", "from")).strip(" .").lower())) is None:
        raise ValueError(f"a message's 'role' must be one of {', '.join(ROLES)}")
    calls = message.get("tool_calls") or message.get("function_call") or []
    if not calls and not message.keys() & {"content", "parts", "value"}:
        raise ValueError("a message has no 'content'")
    content = _first(message, "content", "parts", "value")
    parts = list(content) if isinstance(content, list) else [content]
    if role == "tool" and not any(_RESULT.fullmatch(_kind(part)) for part in parts):
        parts = [{"type": "tool_result", "id": message.get("tool_call_id"), "content": content}]
    if thinking := _first(message, "reasoning_content", "reasoning"):
        parts.insert(0, {"type": "thinking", "thinking": thinking})
    for call in calls if isinstance(calls, list) else [calls]:
        if not isinstance(call, dict):
            raise ValueError("a tool call must be an object")
        function = call["function"] if isinstance(call.get("function"), dict) else {}
        parts.append({**call, **function, "type": "tool_call"})
    return role, parts


def _kind(part: Any) -> str:
    return str(part.get("type")) if isinstance(part, dict) else ""


def _turns(role: str, parts: list[Any]) -> list[Turn]:
    """Each result is a turn of its own, before the rest."""
    texts: list[Block] = []
    calls, results = [], []
    for part in parts:
        if (kind := _kind(part)) in ("thinking", "reasoning", "redacted_thinking"):
            if thought := text_of(_first(part, "thinking", "text", "content") or part.get("summary")):
                texts.append((f"<think>{thought}</think>", None))
        elif _CALL.fullmatch(kind):
            arguments = _first(part, "arguments", "input", "args", "action") or {}
            function = {
                "name": str(_first(part, "name", "toolName") or kind),
                "arguments": arguments if isinstance(arguments, str) else as_json(arguments),
            }
            calls.append(({"id": _call_id(part), "type": "function", "function": function}, _mark(part)))
        elif _RESULT.fullmatch(kind):
            result = _first(part, "content", "output", "response", "result")
            ttl = next(filter(None, map(_mark, [part, *(result if isinstance(result, list) else ())])), None)
            results.append(
                _turn("tool", [(_result_text(result), ttl)], []) | {"tool_call_id": _call_id(part)}
            )
        else:
            texts.append((text_of(part), _mark(part)))
    is_said = texts or calls or not results
    return [*results, *[_turn("user" if role == "tool" else role, texts, calls)] * bool(is_said)]


def _turn(role: str, texts: list[Block], calls: list[Block]) -> Turn:
    turn = {"role": role, "content": _content(texts, calls)}
    return turn | {"tool_calls": [call for call, _ in calls]} if calls else turn


def _content(texts: Sequence[Block], calls: Sequence[Block] = ()) -> str:
    texts = [(text, ttl) for text, ttl in texts if text or ttl]
    marks = {at: ttl for at, (_, ttl) in enumerate((*texts, *calls)) if ttl}
    return Content.of([text for text, _ in texts], marks)


def _blocks(turn: Message) -> tuple[list[Block], list[Block]]:
    """The arguments of `_turn` that would make it."""
    texts, marks = blocks_of(turn["content"])
    blocks = [(one, marks.get(at)) for at, one in enumerate((*texts, *turn.get("tool_calls", ())))]
    return blocks[: len(texts)], blocks[len(texts) :]


def _call_id(part: dict[str, Any]) -> str:
    return str(_first(part, "call_id", "tool_use_id", "tool_call_id", "toolCallId", "id") or "call")


def _result_text(result: Any) -> str:
    """A tool may return any JSON."""
    has_parts = isinstance(result, list) and any(_PART.search(_kind(part)) for part in result)
    return text_of(result) if has_parts or isinstance(result, str | None) else as_json(result)
