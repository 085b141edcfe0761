"""What a back end answers: text or scores, and the tokens that they cost."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Literal

from sglang_repro.protocol.requests import GenerateRequest, Origin, Surplus

NO_CACHED_TOKENS = (
    "no cached tokens reported: vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report"
)


@dataclass(frozen=True)
class Usage:
    """A system's own token counts. What it does not report is None, never zero."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


def total_usage(usages: Iterable[Usage]) -> Usage:
    """A count that any of them lacks is unknown."""
    columns = zip((0, 0, 0), *map(astuple, usages), strict=True)
    return Usage(*(None if None in column else sum(column) for column in columns))


@dataclass(frozen=True)
class TokenLogprob:
    """Among the tokens that any constraint allows, and before bias, penalties and temperature."""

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
class Delivery:
    """How the tokens of a streamed reply arrived."""

    tokens: int
    chunks: int
    waited_s: float
    """From sending the request to the first chunk."""
    later_tokens: int
    """The tokens that came after the first chunk."""
    seconds: float
    """From the first chunk to the last token."""
    is_counted: bool
    """The server said how many tokens the first chunk held. Otherwise it is taken for one."""


@dataclass(frozen=True)
class Service:
    """What an engine of ours knows of a call's way through it. The times are on the back end's clock."""

    queued_at: float
    changes: tuple[float, ...]
    """When it was admitted, and then by turns when it was preempted and admitted again."""
    replica: int = 0
    prefill_replica: int | None = None
    """Where its prompt was computed, if that was elsewhere."""
    transfer: tuple[float, float] | None = None
    """When its prompt was finished there, and when it was admitted here."""

    @property
    def queued_s(self) -> float:
        return self.changes[0] - self.queued_at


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
    delivery: Delivery | None = None
    id: str | None = None
    """A later turn of its session can branch from it by this."""
    reasoning: str | None = None
    """The thinking, if the back end has parted it from the text."""
    is_thinking: bool = False
    """That thinking has not been closed."""
    token_times: Sequence[float] = field(default=(), repr=False, compare=False)
    """When each token came, or each chunk of several. Only their gaps are used, so any clock will do."""
    service: Service | None = field(default=None, compare=False)


OnProgress = Callable[[Generation], None] | None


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
    if generation.id is not None:
        meta["id"] = generation.id
    if not request.logprobs:
        return meta
    for side, entries in (("input", generation.prompt_logprobs), ("output", generation.output_logprobs)):
        meta[f"{side}_token_logprobs"] = [entry.triple() for entry in entries]
        if request.alternatives:
            meta[f"{side}_top_logprobs"] = [[top.triple() for top in entry.alternatives] for entry in entries]
    meta["output_token_logprobs_length"] = len(generation.output_logprobs)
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
    service: Service | None = field(default=None, compare=False)


@dataclass(frozen=True)
class CallRecord:
    reply: Generation | Scores
    started_at: float
    finished_at: float
    origin: Origin = field(default_factory=Origin)
