"""The settings of a call and of a run, as users write them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from sglang_repro.protocol import NEUTRAL_SAMPLING, GenerateRequest, SamplingParams, require_flag

_REPORTING = (
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "return_text_in_logprobs",
    "priority",
)
CALL_SETTINGS = frozenset(
    [*(setting.name for setting in fields(SamplingParams)), *NEUTRAL_SAMPLING, *_REPORTING]
)


def given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set. A bad one is refused here, at the line that has it."""
    settings = {name: value for name, value in settings.items() if value is not None}
    sampling = request_with(settings).sampling
    # As they are now: the call may be made later, on another thread.
    return settings | {name: getattr(sampling, name) for name in ("stop", "json_schema") if name in settings}


def request_with(settings: Mapping[str, Any]) -> GenerateRequest:
    """A request that still lacks its prompt."""
    logprobs = bool(settings.get("return_logprob"))
    start = settings.get("logprob_start_len", -1)
    return GenerateRequest(
        "",
        SamplingParams.from_dict({name: value for name, value in settings.items() if name not in _REPORTING}),
        logprobs=logprobs,
        prompt_logprobs_from=start if logprobs and start != -1 else None,
        alternatives=settings.get("top_logprobs_num", 0),
        priority=settings.get("priority", 0),
    )


@dataclass
class Frontend:
    """The interpreter's optimisations, each of which an ablation turns off."""

    parallel: bool = True
    hint: bool = True
    speculate: bool = True

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "Frontend":
        known = [setting.name for setting in fields(cls)]
        for name, value in settings.items():
            if name not in known:
                raise ValueError(f"unknown frontend setting {name!r}; there are {', '.join(known)}")
            require_flag(f"frontend.{name}", value)
        return cls(**settings)
