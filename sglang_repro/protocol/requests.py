"""What a program asks of a back end: to generate text, or to score options."""

from __future__ import annotations

import hashlib
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sglang_repro.protocol.checks import require_integer
from sglang_repro.protocol.errors import Unsupported
from sglang_repro.protocol.reasoning import reasoning_parser
from sglang_repro.protocol.sampling import SamplingParams

Message = Mapping[str, Any]
"""`role` and `content`, which is text; and `tool_calls`, `tool_call_id` or `name` as in OpenAI's API."""
NO_ROLE = ""
"""The role of text that a program wrote between turns."""

ORIGIN_TERMS = ("priority", "lora_path", "cache_salt")
MAX_ALTERNATIVES = 20
MAX_FRAMES = 64
IMAGE_MARK, VIDEO_MARK = "<image>", "<video>"
MARK_ESCAPE = re.compile("(?<=<)␛(?=image>|video>)")
"""It keeps a text, such as HTML, from being taken for a mark. The model does not see it."""


def escape_marks(text: str) -> str:
    return re.sub("<(?=image>|video>)", "<␛", text)


def common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:  # The usual case, and much quicker than the loop.
        return length
    return next((index for index in range(length) if a[index] != b[index]), length)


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


def marks_of(visuals: Sequence[Visual]) -> re.Pattern[str]:
    """In a prompt without a video, `<video>` is text, and likewise for images."""
    return re.compile("|".join({visual.mark for visual in visuals}))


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
class Origin:
    """A request's context: who calls, and on what terms. It goes whole from a program to the scheduler."""

    program: str | None = None
    """The same for all calls of one run, its forks' too."""
    turn: int = 0
    """How many calls that run has made before."""
    tenant: str | None = None
    hints: Mapping[str, Any] = field(default_factory=dict, hash=False)
    priority: int = 0
    """Higher is admitted sooner and preempted later."""
    lora_path: str | None = None
    """The name of one of the engine's adapters."""
    cache_salt: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_integer("priority", self.priority)
        for name in ("tenant", "lora_path", "cache_salt"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string, not {reprlib.repr(value)}")

    @property
    def namespace(self) -> tuple[str | None, str | None] | None:
        """Requests share what is cached only if theirs are equal. None is that of a plain request."""
        names = self.lora_path, self.cache_salt
        return None if names == (None, None) else names

    def terms(self) -> dict[str, Any]:
        """What it asks of the back end, under the names that servers use."""
        return {name: value for name in ORIGIN_TERMS if (value := getattr(self, name))}


@dataclass(frozen=True)
class Splice:
    """A branch wrote `prompt[start:end]` straight after `prompt[:forked_at]`. Its KV may stand in there."""

    forked_at: int
    start: int
    end: int


@dataclass(frozen=True)
class SessionTurn:
    """The prompt goes on from a reply in this session: the one whose id is `rid`, or else the last."""

    id: str
    rid: str | None = None


@dataclass(frozen=True)
class ToolCalls:
    """What the engine must know of the calls that an output may hold."""

    marks: tuple[str, ...]
    """Special tokens that stay in the text."""
    grammar: str | None = None
    """In llguidance's Lark: of the whole answer, or with `triggers` of a call and any text after it."""
    triggers: tuple[tuple[str, str], ...] = ()
    """Regexes. After a match, the output completes a call that starts as stated."""


@dataclass(frozen=True)
class GenerateRequest:
    prompt: str | tuple[int, ...]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    logprobs: bool = False
    """Report the log-probability of each output token."""
    prompt_logprobs_from: int | None = None
    """List the prompt's tokens too, from this position on. The first one listed has no log-probability."""
    alternatives: int = 0
    """How many likeliest tokens to list beside each log-probability."""
    as_much_as_fits: bool = False
    """Lower `max_new_tokens` to what the KV pool has room for, instead of refusing it."""
    messages: tuple[Message, ...] = ()
    """For chat APIs: the prompt's turns, the open one last. Empty if it has no roles."""
    lookahead: int = 0
    """How many tokens an API may write past the stop, for the calls that follow."""
    surplus: Surplus | None = None
    """What the previous call wrote past its stop."""
    visuals: tuple[Visual, ...] = ()
    origin: Origin = Origin()
    splices: tuple[Splice, ...] = ()
    session: SessionTurn | None = None
    reasoning_parser: str | None = None
    """Parts the thinking from the text, and holds a pattern back until the thinking has ended."""
    tools: tuple[Mapping[str, Any], ...] = ()
    """For chat APIs, as OpenAI's lists them. Like `messages`, they are in the prompt already."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """For chat APIs. The prompt has been rendered with them already."""
    add_special_tokens: bool = True
    """False for a text from a chat template, which has written all that belong there, such as BOS."""
    tool_calls: ToolCalls | None = None

    def __post_init__(self) -> None:
        if self.reasoning_parser is not None:
            reasoning_parser(self.reasoning_parser)
        if self.prompt_logprobs_from is not None:
            require_integer("the start of the prompt's log-probabilities", self.prompt_logprobs_from, 0)
        require_integer("the number of top log-probabilities", self.alternatives, 0)
        if self.alternatives > MAX_ALTERNATIVES:
            raise ValueError(f"at most {MAX_ALTERNATIVES} top log-probabilities are listed")


@dataclass(frozen=True)
class ScoreRequest:
    """Asks how likely each option is as the continuation of the context."""

    context: str
    options: tuple[str, ...]
    messages: tuple[Message, ...] = ()
    visuals: tuple[Visual, ...] = ()
    origin: Origin = Origin()
    splices: tuple[Splice, ...] = ()
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        if not self.options or not all(isinstance(option, str) and option for option in self.options):
            raise ValueError(
                f"choices must be one or more non-empty strings, not {reprlib.repr(list(self.options))}"
            )


def refuse_extras(
    request: GenerateRequest | ScoreRequest, system: str, honours: Collection[str] = ()
) -> None:
    """For a back end: raises Unsupported if the request asks for an extra that is not among `honours`."""
    asked = [
        *request.origin.terms(),
        *(name for name in ("splices", "session") if getattr(request, name, None)),
    ]
    if isinstance(request, GenerateRequest):
        asked += request.sampling.extras()
        if request.reasoning_parser and request.sampling.is_constrained:  # Otherwise the caller can part it.
            asked.append("reasoning_parser")
    if lacking := [name for name in asked if name not in honours]:
        raise Unsupported(f"{system} does not support {', '.join(lacking)}")
