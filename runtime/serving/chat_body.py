"""The body of a chat request: messages, and the tools that the model may call."""

import json
from collections.abc import Mapping, Set
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from sglang_repro.protocol import IMAGE_MARK, VIDEO_MARK, escape_marks
from sglang_repro.runtime.serving.bodies import Body, OpenAIBody
from sglang_repro.runtime.serving.limits import MAX_TOOLS

TOOL_NAME = r"[A-Za-z0-9_.:-]{1,128}"


def without_marks(fields: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(escape_marks(json.dumps(fields, ensure_ascii=False))))


class Function(Body):
    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude=True)


class Tool(Body):
    type: Literal["function"]
    function: Function
    cache_control: Any = Field(None, exclude=True)


class CalledFunction(Body):
    # Clients send a call back with what they have added, such as its parsed arguments.
    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: str | dict[str, Any] | None = None


class Call(Body):
    model_config = ConfigDict(extra="ignore")

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    # Clients send a reply back as they got it, with its empty fields.
    model_config = ConfigDict(extra="allow")
    ignored: ClassVar[Set[str]] = {"annotations", "cache_control", "id", "parsed", "provider_specific_fields"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[Call] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    def plain(self) -> dict[str, Any]:
        """With a mark for each image and video, whose data is listed under that mark as a key."""
        given = self.model_extra or {}
        extra = {name: value for name, value in given.items() if value and name not in self.ignored}
        if unknown := extra.keys() - {"name"}:
            raise ValueError(f"messages.{min(unknown)} is not implemented")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"a {self.role} message cannot have tool_calls")
        own = self.model_dump(include={"tool_calls", "tool_call_id"})
        own["reasoning_content"] = self.reasoning_content or self.reasoning
        extra |= {name: value for name, value in own.items() if value}
        content = (self.content or self.refusal or "") if self.role == "assistant" else self.content
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        pieces, after_text = [], False
        sources: dict[str, list[str]] = {IMAGE_MARK: [], VIDEO_MARK: []}
        for part in parts:
            match part:
                case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                    pieces.append("\n" * after_text + escape_marks(text))
                    after_text = True
                case {"type": "image_url", "image_url": {"url": str(url)}} | {
                    "type": "video_url",
                    "video_url": {"url": str(url)},
                }:
                    mark = IMAGE_MARK if part["type"] == "image_url" else VIDEO_MARK
                    sources[mark].append(url)
                    pieces.append(mark)
                    after_text = False
                case {"type": str(kind)} if kind not in ("text", "image_url", "video_url"):
                    raise ValueError(f"message content of type {kind} is not implemented")
                case _:
                    raise ValueError(
                        "a message's content must be text, or a list of text, image_url and video_url parts"
                    )
        role = "system" if self.role == "developer" else self.role
        return without_marks(extra) | sources | {"role": role, "content": "".join(pieces)}


class ChatBody(OpenAIBody):
    neutral: ClassVar[Mapping[str, Any]] = {**OpenAIBody.neutral, "add_special_tokens": False, "echo": False}

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    """By default, unless the final message is continued."""
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    separate_reasoning: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    @property
    def opens_turn(self) -> bool:
        if self.add_generation_prompt is None:
            return not self.continue_final_message
        return self.add_generation_prompt

    def has_visuals(self) -> bool:
        lists = (message.content for message in self.messages if isinstance(message.content, list))
        kinds = (part.get("type") for parts in lists for part in parts if isinstance(part, dict))
        return any(kind in ("image_url", "video_url") for kind in kinds)
