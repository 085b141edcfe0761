"""The body of a request to /v1/responses, which is read as the chat request that asks for the same."""

import reprlib
from collections.abc import Mapping, Set
from typing import Any, ClassVar, Self

from pydantic import Field

from sglang_repro.protocol import Unsupported
from sglang_repro.runtime.serving.chat_body import ChatBody

_STORED = ("previous_response_id", "conversation", "prompt")
_CHAT_ONLY = ("messages", "response_format", "max_tokens", "max_completion_tokens")


class ResponsesBody(ChatBody):
    neutral: ClassVar[Mapping[str, Any]] = {
        **ChatBody.neutral,
        **{"background": False, "include": [], "truncation": "disabled"},
        **{"n": 1, "logprobs": False, "top_logprobs": 0},
    }
    ignored: ClassVar[Set[str]] = ChatBody.ignored - {"metadata"}

    metadata: dict[str, Any] = Field(default_factory=dict)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    _own_choice: Any = None
    """`tool_choice` as the client wrote it."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        given = {name: value for name, value in fields.items() if value is not None}
        if stored := given.keys() & _STORED:
            raise Unsupported(
                f"{min(stored)} is not implemented: nothing is stored, so send all of the input"
            )
        if foreign := given.keys() & _CHAT_ONLY:
            raise ValueError(f"{min(foreign)} is a field of /v1/chat/completions")
        if given.get("include") == ["reasoning.encrypted_content"]:  # The reasoning comes as plain text.
            del given["include"]
        text, reasoning = (_settings(given, name) for name in ("text", "reasoning"))
        rules = [{"role": "system", "content": given["instructions"]}] if given.get("instructions") else []
        given |= {
            "messages": rules + _messages(given.pop("input", None)),
            "response_format": _nested(text.pop("format", None), "json_schema"),
            "verbosity": text.pop("verbosity", None),
            "reasoning_effort": reasoning.pop("effort", None),
            "tools": _nested(given.get("tools"), "function"),
            "tool_choice": _nested(given.get("tool_choice"), "function"),
        }
        reasoning.pop("summary", None)
        given |= {f"text.{name}": value for name, value in text.items()}
        given |= {f"reasoning.{name}": value for name, value in reasoning.items()}
        match given["tool_choice"]:
            case {"type": "allowed_tools", "tools": tools, **allowed}:
                allowed["tools"] = _nested(tools, "function")
                given["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
        body = super().from_fields(given)
        body._own_choice = fields.get("tool_choice") or "auto"
        return body

    @property
    def limit(self) -> int | None:
        return self.max_output_tokens

    def echoed(self) -> dict[str, Any]:
        """The settings that a response repeats."""
        names = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")
        return {name: getattr(self, name) for name in names} | {
            "tools": [
                {"type": "function", **one.function.model_dump(), "strict": one.function.strict}
                for one in self.tools
            ],
            "tool_choice": self._own_choice,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "store": False,
        }


def _settings(given: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(settings := given.pop(name, {}), dict):
        raise ValueError(f"{name} must be an object, not {reprlib.repr(settings)}")
    return settings


def _nested(value: Any, kind: str) -> Any:
    """The chat API puts the fields of a `kind` under that name. Its checks refuse what is malformed."""

    def nest(one: Any) -> Any:
        if not isinstance(one, dict) or one.get("type") != kind:
            return one
        return {
            "type": kind,
            kind: {name: field for name, field in one.items() if name != "type" and field is not None},
        }

    return list(map(nest, value)) if isinstance(value, list) else nest(value)


def _messages(items: Any) -> list[dict[str, Any]]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise ValueError("input must be a text or a list of items")
    messages: list[dict[str, Any]] = []

    def turn(*, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """An assistant's thinking, text and calls come as items of their own, in that order."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & without:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                turn().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output)})
            case {"type": "reasoning", "content": [_, *_] as parts}:
                message = turn(without=("content", "tool_calls"))
                earlier = [message["reasoning_content"]] if "reasoning_content" in message else []
                message["reasoning_content"] = "\n\n".join([*earlier, *map(_thinking, parts)])
            case {"type": "reasoning"}:  # Another server's: a summary, or encrypted.
                pass
            case {"role": "assistant", "content": content}:
                turn(without=("content", "tool_calls"))["content"] = _content(content)
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise ValueError(
                    "an item of input must be a whole message, function_call, function_call_output "
                    f"or reasoning, not {reprlib.repr(item)}"
                )
    return messages


def _thinking(part: Any) -> str:
    match part:
        case {"text": str(text)}:
            return text
    raise ValueError(f"a part of a reasoning item must have a text, and is {reprlib.repr(part)}")


def _content(content: Any) -> Any:
    def part(one: Any) -> Any:
        match one:
            case {"type": "input_text" | "output_text", "text": text} | {"type": "refusal", "refusal": text}:
                return {"type": "text", "text": text}
            case {"type": "input_image", "image_url": url}:
                return {"type": "image_url", "image_url": {"url": url}}
        return one

    return list(map(part, content)) if isinstance(content, list) else content
