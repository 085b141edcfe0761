"""What programs and systems say to each other: plain types, on the standard library alone."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, Protocol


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
        require_flag("ignore_eos", self.ignore_eos)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> SamplingParams:
        """Read settings as users write them: None means the default, and `stop` may be one string."""
        if not isinstance(settings, Mapping):
            raise ValueError(f"sampling parameters must be a dict, not {type(settings).__name__}")
        given = {name: value for name, value in settings.items() if value is not None}
        known = [setting.name for setting in fields(cls)]
        for name in given:
            if name not in known:
                raise ValueError(f"unsupported sampling parameter {name!r}; there are {', '.join(known)}")
        if isinstance(stop := given.get("stop"), str | list):
            given["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
        return cls(**given)


@dataclass(frozen=True)
class GenerateRequest:
    prompt: str | tuple[int, ...]
    sampling: SamplingParams = SamplingParams()
    logprobs: bool = False
    """Report the log-probability of each output token."""
    prompt_logprobs_from: int | None = None
    """Report them for the prompt too, from this position on. The first token has none."""
    alternatives: int = 0
    """How many likeliest tokens to list beside each log-probability."""

    def __post_init__(self) -> None:
        if self.prompt_logprobs_from is not None:
            require_integer("the start of the prompt's log-probabilities", self.prompt_logprobs_from, 0)
        require_integer("the number of top log-probabilities", self.alternatives, 0)


@dataclass(frozen=True)
class ScoreRequest:
    """Asks how likely each option is as the continuation of the context."""

    context: str
    options: tuple[str, ...]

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
    """Under the model's own distribution, before temperature, top-k and top-p."""

    token: int
    logprob: float
    alternatives: tuple[TokenLogprob, ...] = ()

    def triple(self) -> tuple[float | None, int, str | None]:
        """As `meta_info` lists it: the log-probability, the token, and a place for its text."""
        return self.logprob, self.token, None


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
    if request.prompt_logprobs_from == 0 and generation.prompt_ids:  # Nothing predicts the first token.
        meta["input_token_logprobs"].insert(0, (None, generation.prompt_ids[0], None))
        meta.get("input_top_logprobs", []).insert(0, None)
    return meta


@dataclass(frozen=True)
class OptionScore:
    context_tokens: int
    """How many of the context's tokens precede the option's: fewer than all if the two merge."""
    logprobs: tuple[TokenLogprob, ...]


@dataclass(frozen=True)
class Scores:
    options: tuple[OptionScore, ...]
    usage: Usage
    """The prompt tokens are context plus option, once per option."""
    context_ids: tuple[int, ...] | None = None


@dataclass(frozen=True)
class CallRecord:
    reply: Generation | Scores
    started_at: float
    finished_at: float


@dataclass(frozen=True)
class SystemInfo:
    version: str
    dtype: str
    kernels: str | None
    model: dict[str, Any]
    details: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


class Clock:
    """Time, and who runs when. This one is the wall clock, under which all threads run freely.

    Programs and the engine wait only through it, so another clock can make them take turns or run on
    virtual time.
    """

    def now(self) -> float:
        return time.perf_counter()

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


class Backend(Protocol):
    """A system that runs calls. Bad input raises ValueError; cancelling a future cancels its call."""

    @property
    def clock(self) -> Clock: ...

    def submit_generate(
        self, request: GenerateRequest, on_progress: Callable[[Generation], None] | None = None
    ) -> Future[Generation]:
        """`on_progress` gets the output so far as it grows; text is never taken back."""

    def submit_score(self, request: ScoreRequest) -> Future[Scores]: ...

    def info(self) -> SystemInfo: ...

    def stats(self) -> Mapping[str, int]:
        """Gauges, and counts since the start. A system leaves out what it does not know."""

    def flush_cache(self) -> None: ...

    def shutdown(self) -> None: ...
