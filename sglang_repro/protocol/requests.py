"""What a program asks of a back end: to generate text, or to score options."""

from __future__ import annotations

import hashlib
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Real
from typing import Any

from sglang_repro.protocol.checks import require_flag, require_integer, without_neutral

Message = Mapping[str, str]
NO_ROLE = ""
"""The role of text that a program wrote between turns."""

# Settings that clients send unasked. They are not implemented, and pass only at the value that does nothing.
NEUTRAL_SAMPLING: Mapping[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
    "min_new_tokens": 0,
    "n": 1,
    "logit_bias": {},
    "no_stop_trim": False,
    "stop_regex": [],
    "stop_token_ids": [],
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
}
MAX_STOPS, MAX_STOP_LENGTH, MAX_ALTERNATIVES = 64, 1024, 20
MAX_FRAMES = 64
IMAGE_MARK, VIDEO_MARK = "<image>", "<video>"


def common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:  # The usual case, and much quicker than the loop.
        return length
    return next((index for index in range(length) if a[index] != b[index]), length)


def _is_number(value: object) -> bool:
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # An integer that no float can hold.
        return False


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int = 128
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = -1
    """-1 is no limit."""
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    regex: str | None = None
    json_schema: str | None = None
    """As JSON text."""

    def __post_init__(self) -> None:
        require_integer("max_new_tokens", self.max_new_tokens, 0)
        if not _is_number(self.temperature) or self.temperature < 0:
            raise ValueError(f"temperature must be a number of at least 0, not {self.temperature!r}")
        if not _is_number(self.top_p) or not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        require_integer("top_k", self.top_k)
        if self.top_k < 1 and self.top_k != -1:
            raise ValueError(f"top_k must be at least 1, or -1 for no limit, not {self.top_k}")
        if self.seed is not None:
            require_integer("seed", self.seed)
        if not isinstance(self.stop, tuple) or not all(isinstance(s, str) and s for s in self.stop):
            raise ValueError(
                f"stop must be a non-empty string or a list of them, not {reprlib.repr(self.stop)}"
            )
        if len(self.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop):
            raise ValueError(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
        require_flag("ignore_eos", self.ignore_eos)
        for name in ("regex", "json_schema"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string, not {getattr(self, name)!r}")
        if self.regex is not None and self.json_schema is not None:
            raise ValueError("give only one of regex and json_schema")

    @property
    def is_constrained(self) -> bool:
        return self.regex is not None or self.json_schema is not None

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> SamplingParams:
        """Read settings as users write them: None means the default, and `stop` may be one string."""
        if not isinstance(settings, Mapping):
            raise ValueError(f"sampling parameters must be a dict, not {type(settings).__name__}")
        given = without_neutral(settings, NEUTRAL_SAMPLING)
        known = [setting.name for setting in fields(cls)]
        for name in given:
            if name not in known:
                raise ValueError(f"unsupported sampling parameter {name!r}; there are {', '.join(known)}")
        if isinstance(stop := given.get("stop"), str | list):
            given["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
        if not isinstance(schema := given.get("json_schema", ""), str):
            given["json_schema"] = _schema_text(schema)
        return cls(**given)


def _schema_text(schema: Any) -> str:
    """From a dict, or a Pydantic model."""
    try:
        return json.dumps(schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema must be JSON text, a dict or a Pydantic model: {error}") from None


@dataclass(frozen=True)
class Visual:
    """An image, or a video's frames, each as the bytes of an image file. Its mark stands for it in a text."""

    frames: tuple[bytes, ...] = field(repr=False)
    is_video: bool = False

    @property
    def mark(self) -> str:
        return VIDEO_MARK if self.is_video else IMAGE_MARK

    @cached_property
    def digest(self) -> str:
        hashes = b"".join(hashlib.sha256(frame).digest() for frame in self.frames)
        return hashlib.sha256(self.mark.encode() + hashes).hexdigest()


@dataclass(frozen=True)
class Surplus:
    """What an API wrote when it was left to run past a stop. runtime/speculation.py reads it."""

    prompt: str
    text: str
    token_ends: tuple[int, ...] | None
    """Where in `text` each token ends, if the API said."""
    ended: bool
    """The model ended the text itself."""
    sampling: SamplingParams


@dataclass(frozen=True)
class GenerateRequest:
    prompt: str | tuple[int, ...]
    sampling: SamplingParams = SamplingParams()
    logprobs: bool = False
    """Report the log-probability of each output token."""
    prompt_logprobs_from: int | None = None
    """List the prompt's tokens too, from this position on. The first one listed has no log-probability."""
    alternatives: int = 0
    """How many likeliest tokens to list beside each log-probability."""
    priority: int = 0
    """Higher is admitted sooner and preempted later."""
    as_much_as_fits: bool = False
    """Lower `max_new_tokens` to what the KV pool has room for, instead of refusing it."""
    messages: tuple[Message, ...] = ()
    """For chat APIs: the prompt's turns, the open one last. Empty if it has no roles."""
    lookahead: int = 0
    """How many tokens an API may write past the stop, for the calls that follow."""
    surplus: Surplus | None = None
    """From the reply before."""
    visuals: tuple[Visual, ...] = ()

    def __post_init__(self) -> None:
        if self.prompt_logprobs_from is not None:
            require_integer("the start of the prompt's log-probabilities", self.prompt_logprobs_from, 0)
        require_integer("the number of top log-probabilities", self.alternatives, 0)
        if self.alternatives > MAX_ALTERNATIVES:
            raise ValueError(f"at most {MAX_ALTERNATIVES} top log-probabilities are listed")
        require_integer("priority", self.priority)


@dataclass(frozen=True)
class ScoreRequest:
    """Asks how likely each option is as the continuation of the context."""

    context: str
    options: tuple[str, ...]
    messages: tuple[Message, ...] = ()
    visuals: tuple[Visual, ...] = ()

    def __post_init__(self) -> None:
        if not self.options or not all(isinstance(option, str) and option for option in self.options):
            raise ValueError(
                f"choices must be one or more non-empty strings, not {reprlib.repr(list(self.options))}"
            )
