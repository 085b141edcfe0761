"""What programs and systems say to each other: plain types, on the standard library alone."""

from __future__ import annotations

import hashlib
import json
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, Protocol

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
    "stop_regex": [],
    "stop_token_ids": [],
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
}
MAX_STOPS, MAX_STOP_LENGTH, MAX_ALTERNATIVES = 64, 1024, 20
MAX_FRAMES = 64
IMAGE_MARK, VIDEO_MARK = "<image>", "<video>"
NO_CACHED_TOKENS = (
    "no cached tokens reported: vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report"
)


class Unsupported(ValueError):
    """The request is sound, but this back end cannot do it."""


class BackendError(RuntimeError):
    """A remote back end failed, or could not be reached."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def require_integer(name: str, value: object, minimum: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")


def common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:  # The usual case, and much quicker than the loop.
        return length
    return next((index for index in range(length) if a[index] != b[index]), length)


def without_neutral(settings: Mapping[str, Any], neutral: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the settings that ask for nothing, and refuse by name those of `neutral` that do."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name in neutral.keys() & given.keys():
        value = given.pop(name)
        if (list(value) if isinstance(value, tuple) else value) != neutral[name]:
            raise Unsupported(f"{name} is not implemented; leave it out, or set it to {neutral[name]!r}")
    return given


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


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
            raise ValueError(f"stop must be a non-empty string or a list of them, not {self.stop!r}")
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
            raise ValueError(f"choices must be one or more non-empty strings, not {list(self.options)!r}")


@dataclass(frozen=True)
class Usage:
    """A system's own token counts. What it does not report is None, never zero."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


@dataclass(frozen=True)
class TokenLogprob:
    """Among the tokens that any constraint allows, and before temperature, top-k and top-p."""

    token: int | None
    """None from an API that names no ids."""
    logprob: float | None
    alternatives: tuple[TokenLogprob, ...] = ()
    text: str | None = None
    """Empty for a token that leaves a character unfinished."""
    forced: bool = False
    """A constraint left no choice, so its log-probability is 0."""

    def triple(self) -> tuple[float | None, int | None, str | None]:
        """As `meta_info` lists it."""
        return self.logprob, self.token, self.text


@dataclass(frozen=True)
class Generation:
    text: str
    finish_reason: Literal["stop", "length"] | None
    """None while the call is still running."""
    usage: Usage
    prompt_ids: tuple[int, ...] | None = None
    output_ids: tuple[int, ...] | None = None
    matched_stop: str | int | None = None
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
    output_logprobs: tuple[TokenLogprob, ...] = ()
    first_token_at: float | None = None
    """On the backend's clock."""
    starts_forced: bool = False
    """A constraint gave the first token, so the prompt's last logits were not needed."""
    surplus: Surplus | None = None
    speculated: bool = False
    """It was cut from an earlier surplus, and no call was made."""


def generation_meta(request: GenerateRequest, generation: Generation) -> dict[str, Any]:
    """The `meta_info` that users see."""
    reason: dict[str, Any] | None = None
    if generation.finish_reason == "stop":
        reason = {"type": "stop", "matched": generation.matched_stop}
    elif generation.finish_reason == "length":
        reason = {"type": "length", "length": generation.usage.output_tokens}
    meta: dict[str, Any] = {
        "prompt_tokens": generation.usage.prompt_tokens,
        "completion_tokens": generation.usage.output_tokens,
        "cached_tokens": generation.usage.cached_tokens,
        "finish_reason": reason,
    }
    if not request.logprobs:
        return meta
    for side, entries in (("input", generation.prompt_logprobs), ("output", generation.output_logprobs)):
        meta[f"{side}_token_logprobs"] = [entry.triple() for entry in entries]
        if request.alternatives:
            meta[f"{side}_top_logprobs"] = [[top.triple() for top in entry.alternatives] for entry in entries]
    if request.sampling.is_constrained:
        meta["output_token_forced"] = [entry.forced for entry in generation.output_logprobs]
    return meta


@dataclass(frozen=True)
class OptionScore:
    context_tokens: int | None
    """How many of the context's tokens precede the option's: fewer than all if the two merge."""
    logprobs: tuple[TokenLogprob, ...]


@dataclass(frozen=True)
class Scores:
    options: tuple[OptionScore, ...]
    usage: Usage
    """The prompt tokens are context plus option, once per option."""
    context_ids: tuple[int, ...] | None = None
    chosen: int | None = None
    """From a system that picks by a rule of its own, and gives no scores."""


@dataclass(frozen=True)
class CallRecord:
    reply: Generation | Scores
    started_at: float
    finished_at: float


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of an engine's time, and for a forward pass the least work that would do it."""

    name: Literal["plan", "model", "absorb"]
    started_at: float
    finished_at: float
    tokens: int = 0
    sequences: int = 0
    operations: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Ceilings:
    operations_per_s: float
    bytes_per_s: float

    def times(self, devices: int) -> Ceilings:
        return Ceilings(self.operations_per_s * devices, self.bytes_per_s * devices)

    def least_seconds(self, operations: int, size: int) -> float:
        return max(operations / self.operations_per_s, size / self.bytes_per_s)


@dataclass(frozen=True)
class SystemInfo:
    version: str | None
    dtype: str | None
    kernels: str | None
    model: dict[str, Any]
    details: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    in_process: bool = True
    """Whether the harness's own memory is the system's."""


class Clock:
    """Time, and who runs when. This one is the wall clock, under which all threads run freely.

    Programs and the engine wait only through it, so another clock can make them take turns or run on
    virtual time.
    """

    def now(self) -> float:
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def start(self, workers: Sequence[Callable[[], None]]) -> None:
        """Run each worker on a program thread of its own."""
        for worker in workers:
            threading.Thread(target=worker, name="program", daemon=True).start()

    def wait(self, future: Future[Any]) -> None:
        """Block until the future is finished or cancelled."""
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        done.wait()

    def engine_turn(self) -> AbstractContextManager[None]:
        """Held by an engine for the length of one step."""
        return nullcontext()


def finished(result: Any = None) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class Backend(Protocol):
    """A system that runs calls. Bad input raises ValueError; cancelling a future cancels its call."""

    @property
    def clock(self) -> Clock: ...

    def submit_generate(
        self, request: GenerateRequest, on_progress: Callable[[Generation], None] | None = None
    ) -> Future[Generation]:
        """`on_progress` gets the output so far as it grows; text is never taken back."""

    def submit_score(self, request: ScoreRequest) -> Future[Scores]: ...

    def submit_hint(self, prefix: str, visuals: Sequence[Visual] = ()) -> Future[Any]:
        """Say that calls will start with this text. What that computes is charged to the first of them."""

    def render_chat(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        """A conversation in the model's own chat template."""

    def info(self) -> SystemInfo: ...

    def stats(self) -> Mapping[str, int]:
        """Gauges, and counts since the start. A system leaves out what it does not know."""

    def timings(self) -> Mapping[str, float]:
        """Seconds spent in its parts since the start, where it knows them."""

    def flush_cache(self) -> None: ...

    def shutdown(self) -> None: ...
