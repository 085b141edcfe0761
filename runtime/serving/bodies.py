"""The request bodies. A field that is not listed here is refused by name."""

import json
from collections.abc import Mapping, Set
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from sglang_repro.protocol import (
    EXTRA_SAMPLING,
    NEUTRAL_SAMPLING,
    Origin,
    SamplingParams,
    Splice,
    without_neutral,
)
from sglang_repro.runtime.requests.arguments import MAX_SAMPLES
from sglang_repro.runtime.serving.limits import (
    MAX_FIELDS,
    MAX_LISTED_IDS,
    MAX_NAME_LENGTH,
    MAX_NON_INTEGERS,
    MAX_SPLICES,
    MAX_VALUES,
)

Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
Names = Name | Annotated[list[Name | None], Field(fail_fast=True)] | None


def _require_few_fields(fields: Any) -> Any:
    """Checked first, since Pydantic would build an error for every unknown field."""
    if isinstance(fields, dict) and len(fields) > MAX_FIELDS:
        raise ValueError(f"there are more than the limit of {MAX_FIELDS} fields")
    return fields


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    _few_fields = model_validator(mode="before")(_require_few_fields)


class WorkBody(Body):
    """The whole body of a request for the engine."""

    neutral: ClassVar[Mapping[str, Any]] = {}
    """Fields that are not implemented, and the value at which each asks for nothing."""
    ignored: ClassVar[Set[str]] = {"rid", "request_id", "log_metrics"}
    """Fields that cannot change the answer."""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        _require_few_values(raw)
        try:
            # The parser lets other threads run only while it is in a function of Python's.
            fields = json.loads(raw.decode("utf-8-sig", "surrogatepass"), parse_int=lambda text: int(text))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ValueError("the body must be a JSON object")
        return cls.from_fields(_require_few_fields(fields))

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        asked = {name: value for name, value in fields.items() if not cls._is_idle(name, fields)}
        try:
            return cls.model_validate(without_neutral(asked, cls.neutral))
        except ValidationError as error:
            problem = error.errors(include_url=False, include_input=False)[0]
            field = ".".join(map(str, problem["loc"]))
            unknown = problem["type"] == "extra_forbidden"
            raise ValueError(
                f"{field} is not implemented" if unknown else f"{field}: {problem['msg']}"
            ) from None

    @classmethod
    def _is_idle(cls, name: str, fields: Mapping[str, Any]) -> bool:
        declined = name.startswith("return_") and fields[name] is False and name not in cls.model_fields
        return declined or name in cls.ignored

    def places(self) -> int:
        """The places that it takes in the queue: one for each sample of each prompt."""
        return 0

    def readings(self) -> int:
        """How often each prompt is tokenised."""
        return 1

    def has_visuals(self) -> bool:
        return False


def _require_few_values(raw: bytes) -> None:
    """Counts the JSON's values without parsing it."""
    if len(raw) <= MAX_NON_INTEGERS:
        return
    pieces = raw.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_NON_INTEGERS + 2)
    outside = b"".join(pieces[::2])
    if len(pieces) // 2 + sum(map(outside.count, b"[{.eE")) > MAX_NON_INTEGERS:
        raise ValueError(
            f"the body has more than the limit of {MAX_NON_INTEGERS:,} values other than integers"
        )
    if outside.count(b",") >= MAX_VALUES:
        raise ValueError(f"the body has more than the limit of {MAX_VALUES:,} values")


def is_batch(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)


def _samples(n: Any) -> int:
    """A bad `n` is refused later, by name."""
    return n if isinstance(n, int) and 1 <= n <= MAX_SAMPLES else 1


def _require_few_ids(settings: Any) -> Any:
    for one in settings if isinstance(settings, list) else [settings]:
        for name in ("logit_bias", "stop_token_ids") if isinstance(one, dict) else ():
            if isinstance(one.get(name), list | dict) and len(one[name]) > MAX_LISTED_IDS:
                raise ValueError(f"{name} has more than the limit of {MAX_LISTED_IDS:,} ids")
    return settings


def _require_short(hints: dict[str, Any]) -> dict[str, Any]:
    """Policies read them on the engine's thread, and may keep them."""
    if len(json.dumps(hints)) > MAX_NAME_LENGTH:
        raise ValueError(f"their JSON is longer than the limit of {MAX_NAME_LENGTH:,} characters")
    return hints


class OriginFields(Body):
    program: Name | None = None
    turn: int = Field(default=0, ge=0, lt=2**63)
    tenant: Name | None = None
    hints: Annotated[dict[str, Any], AfterValidator(_require_short)] = Field(default_factory=dict)

    def plain(self, **terms: Any) -> Origin:
        """`terms` are the priority, adapter and salt, which are top-level fields, as on other servers."""
        return Origin(**dict(self), **terms)


class NativeBody(WorkBody):
    priority: int = 0
    add_special_tokens: bool = True
    origin: OriginFields = OriginFields()
    splices: list[Annotated[list[int], Field(min_length=3, max_length=3)]] = Field(
        default_factory=list, max_length=MAX_SPLICES
    )

    def readings(self) -> int:
        return 1 + 3 * len(self.splices)

    def from_program(self) -> dict[str, Any]:
        """The fields of a request that the language sets, and `Engine.generate` does not."""
        return {
            "splices": tuple(Splice(*one) for one in self.splices),
            "add_special_tokens": self.add_special_tokens,
        }


class GenerateBody(NativeBody):
    # The engine checks these itself, as it does for its Python callers.
    text: Any = None
    input_ids: Any = None
    sampling_params: Annotated[Any, AfterValidator(_require_few_ids)] = None
    image_data: Any = None
    video_data: Any = None
    return_logprob: bool = False
    logprob_start_len: int | None = None
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = True
    stream: bool = False
    hint: bool = False
    lora_path: Names = None
    cache_salt: Names = None
    session_params: Any = None
    reasoning_parser: str | None = None

    def places(self) -> int:
        batch, settings = self.input_ids if self.text is None else self.text, self.sampling_params
        prompts = len(batch) if is_batch(batch) else 1
        if isinstance(settings, list) and len(settings) == prompts <= MAX_NON_INTEGERS:
            return sum(_samples(isinstance(one, dict) and one.get("n")) for one in settings)
        return prompts * _samples(isinstance(settings, dict) and settings.get("n"))

    def has_visuals(self) -> bool:
        return any(
            any(data) if isinstance(data, list) else data for data in (self.image_data, self.video_data)
        )


class ScoreBody(NativeBody):
    text: str
    image_data: list[str] = Field(default_factory=list, fail_fast=True)
    video_data: list[Any] = Field(default_factory=list)
    choices: list[str] = Field(max_length=1024, fail_fast=True)
    lora_path: Name | None = None
    cache_salt: Name | None = None

    def places(self) -> int:
        return len(self.choices)

    def has_visuals(self) -> bool:
        return bool(self.image_data or self.video_data)


class OpenSessionBody(WorkBody):
    ignored: ClassVar[Set[str]] = {*WorkBody.ignored, "capacity_of_str_len"}
    neutral: ClassVar[Mapping[str, Any]] = {"streaming": False}

    session_id: str | None = None


class CloseSessionBody(WorkBody):
    session_id: str
    cache_salt: Name | None = None


class EndProgramBody(WorkBody):
    program: Name


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None
    """It asks for padding, which is never sent."""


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


class OpenAIBody(WorkBody):
    neutral: ClassVar[Mapping[str, Any]] = {
        **{name: value for name, value in NEUTRAL_SAMPLING.items() if name != "n"},
        **{name: [] for name in ("functions", "bad_words")},
        **dict.fromkeys(("use_beam_search", "early_stopping", "include_stop_str_in_output"), False),
        "best_of": 1,
        "cache_prompt": True,
        "function_call": "none",
        "length_penalty": 1,
        "modalities": ["text"],
        "suffix": "",
        "verbosity": "medium",
    }
    ignored: ClassVar[Set[str]] = {
        *WorkBody.ignored,
        *("metadata", "safety_identifier", "service_tier", "store", "user"),
        *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("stream_reasoning", "spaces_between_special_tokens"),
    }

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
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
    lora_path: Name | None = None
    cache_salt: Name | None = None
    origin: OriginFields = OriginFields()
    # SamplingParams checks these, as it does `stop`.
    frequency_penalty: Any = None
    presence_penalty: Any = None
    repetition_penalty: Any = None
    min_p: Any = None
    min_new_tokens: Any = None
    min_tokens: Any = None
    stop_token_ids: Any = None
    stop_regex: Any = None
    logit_bias: Any = None

    @classmethod
    def _is_idle(cls, name: str, fields: Mapping[str, Any]) -> bool:
        if name in ("tool_choice", "function_call") and name not in cls.model_fields:
            return fields[name] in ("auto", "none")  # There are no tools to choose from.
        return fields[name] == fields.get("n") if name == "best_of" else super()._is_idle(name, fields)

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def places(self) -> int:
        return _samples(self.n)

    def sampling(self, max_new_tokens: int) -> SamplingParams:
        names = {"temperature", "top_p", "top_k", "seed", "stop", "ignore_eos", "regex", "min_tokens"}
        settings = _require_few_ids({name: getattr(self, name) for name in (*names, *EXTRA_SAMPLING)})
        settings["top_k"] = self.top_k or None  # 0 is vLLM's way to say no limit.
        settings["json_schema"] = self.response_format.constraint()
        return SamplingParams.from_dict(settings | {"max_new_tokens": max_new_tokens})


class CompletionBody(OpenAIBody):
    neutral: ClassVar[Mapping[str, Any]] = {**OpenAIBody.neutral, "reasoning_effort": "none", "tools": []}
    ignored: ClassVar[Set[str]] = {*OpenAIBody.ignored, "parallel_tool_calls", "separate_reasoning"}

    prompt: Any
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = None

    def places(self) -> int:
        return super().places() * (len(self.prompt) if is_batch(self.prompt) else 1)
