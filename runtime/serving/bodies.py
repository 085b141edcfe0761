"""The request bodies. A field that is not listed here is refused by name."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sglang_repro.protocol import IMAGE_MARK, NEUTRAL_SAMPLING, VIDEO_MARK, SamplingParams, without_neutral


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    neutral: ClassVar[Mapping[str, Any]] = {}
    """Fields that are not implemented, and the value at which each asks for nothing."""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ValueError("the body must be a JSON object")
        try:
            return cls.model_validate(without_neutral(fields, cls.neutral))
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"]))
            unknown = problem["type"] == "extra_forbidden"
            raise ValueError(
                f"{field} is not implemented" if unknown else f"{field}: {problem['msg']}"
            ) from None


class GenerateBody(Body):
    # The engine checks these itself, as it does for its Python callers.
    text: Any = None
    input_ids: Any = None
    sampling_params: Any = None
    image_data: Any = None
    video_data: Any = None
    return_logprob: bool = False
    logprob_start_len: int | None = None
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = True
    priority: int = 0
    stream: bool = False
    hint: bool = False


class ScoreBody(Body):
    text: str
    image_data: list[str] = Field(default_factory=list)
    video_data: list[Any] = Field(default_factory=list)
    choices: list[str] = Field(max_length=1024)


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("response_format takes a json_schema when, and only when, that is its type")
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class OpenAIBody(Body):
    neutral: ClassVar[Mapping[str, Any]] = {
        **{name: value for name, value in NEUTRAL_SAMPLING.items() if name != "n"},
        "best_of": 1,
        "logit_bias": {},
        "store": False,
        "suffix": "",
        "tool_choice": "none",
        "tools": [],
    }

    model: str | None = None
    user: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: Any = None
    ignore_eos: bool | None = None
    regex: str | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    n: int = 1
    priority: int = 0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, max_new_tokens: int) -> SamplingParams:
        names = {"temperature", "top_p", "top_k", "seed", "stop", "ignore_eos", "regex"}
        settings = {name: getattr(self, name) for name in names}
        settings["json_schema"] = self.response_format.constraint()
        return SamplingParams.from_dict(settings | {"max_new_tokens": max_new_tokens})


class CompletionBody(OpenAIBody):
    prompt: Any
    echo: bool = False
    logprobs: int | None = None


class ChatMessage(Body):
    # Clients send a reply back as they got it, with its empty fields.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant"]
    content: Any

    def plain(self, sources: dict[str, list[str]]) -> dict[str, str]:
        """With a mark for each image and video, whose data is added to `sources` under that mark."""
        extra = {name: value for name, value in (self.model_extra or {}).items() if value}
        if unknown := extra.keys() - {"name"}:
            raise ValueError(f"messages.{min(unknown)} is not implemented")
        parts = self.content if isinstance(self.content, list) else [{"type": "text", "text": self.content}]
        content, after_text = "", False
        for part in parts:
            match part:
                case {"type": "text", "text": str(text)}:
                    content, after_text = content + "\n" * after_text + text, True
                case {"type": "image_url", "image_url": {"url": str(url)}} | {
                    "type": "video_url",
                    "video_url": {"url": str(url)},
                }:
                    mark = IMAGE_MARK if part["type"] == "image_url" else VIDEO_MARK
                    sources[mark].append(url)
                    content, after_text = content + mark, False
                case {"type": str(kind)} if kind not in ("text", "image_url", "video_url"):
                    raise ValueError(f"message content of type {kind} is not implemented")
                case _:
                    raise ValueError(
                        "a message's content must be text, or a list of text, image_url and video_url parts"
                    )
        return extra | {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChatBody(OpenAIBody):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
