"""Messages and tools as any API writes them, into the shapes of OpenAI's chat API with text for content."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sglang_repro.protocol import Message

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "observation"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "function_call", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function"], "tool"),
}
THINKING = re.compile(r"<(think|thinking|reasoning|thought)>.*?</\1>\s*", re.DOTALL)
_CALL = re.compile(r".*(tool_use|[-_]call)")
_RESULT = re.compile(r".*(tool[-_]result|_call_(output|response))")

Turn = dict[str, Any]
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
        for turn in found:
            if turns and (is_open or is_item) and turns[-1]["role"] == turn["role"] == "assistant":
                before = turns.pop()
                calls = [*before.get("tool_calls", ()), *turn.get("tool_calls", ())]
                turn = _turn("assistant", [before["content"], turn["content"]], calls)
            turns.append(turn)
        is_open = is_item
    return tuple(turns)


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(text_of, content))
    kind = content.get("type") if isinstance(content, dict) else type(content).__name__
    for key in ("text", "refusal", *["content"] * (kind == "text")):
        if isinstance(content, dict) and _is_text(content, key):
            return str(content[key])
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
        if isinstance(tool.get("function"), dict):
            yield as_json(tool)
            continue
        function = {
            "parameters" if key == "input_schema" else key: value
            for key, value in tool.items()
            if key not in ("type", "cache_control")
        }
        function.setdefault("name", tool.get("type"))  # A vendor's own tool has only a type.
        yield as_json({"type": "function", "function": function})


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
    texts, calls, results = [], [], []
    for part in parts:
        if (kind := _kind(part)) in ("thinking", "reasoning", "redacted_thinking"):
            if thought := text_of(_first(part, "thinking", "text", "content") or part.get("summary")):
                texts.append(f"<think>{thought}</think>")
        elif _CALL.fullmatch(kind):
            arguments = _first(part, "arguments", "input", "args", "action") or {}
            function = {
                "name": str(_first(part, "name", "toolName") or kind),
                "arguments": arguments if isinstance(arguments, str) else as_json(arguments),
            }
            calls.append({"id": _call_id(part), "type": "function", "function": function})
        elif _RESULT.fullmatch(kind):
            result = _result_text(_first(part, "content", "output", "response", "result"))
            results.append({"role": "tool", "content": result, "tool_call_id": _call_id(part)})
        else:
            texts.append(text_of(part))
    is_said = texts or calls or not results
    return [*results, *[_turn("user" if role == "tool" else role, texts, calls)] * bool(is_said)]


def _turn(role: str, texts: list[str], calls: list[Turn]) -> Turn:
    return {"role": role, "content": "\n".join(filter(None, texts))} | (
        {"tool_calls": calls} if calls else {}
    )


def _call_id(part: dict[str, Any]) -> str:
    return str(_first(part, "call_id", "tool_use_id", "tool_call_id", "toolCallId", "id") or "call")


def _result_text(result: Any) -> str:
    """A tool may return any JSON."""
    has_parts = isinstance(result, list) and any(re.search("text$|image", _kind(part)) for part in result)
    return text_of(result) if has_parts or isinstance(result, str | None) else as_json(result)
