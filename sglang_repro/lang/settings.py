"""The settings of a call and of a run, as users write them."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, fields
from typing import Any

from sglang_repro.protocol import (
    NEUTRAL_SAMPLING,
    ORIGIN_TERMS,
    GenerateRequest,
    Origin,
    SamplingParams,
    require_flag,
    require_integer,
)

MAX_SAMPLES = 1024
_REPORTING = ("return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs")
# These bear on all of a run's text, so they cannot change in its course.
_OF_A_RUN = ("cache_salt", "chat_template_kwargs")
_OF_AN_ORIGIN = ("tenant", "hints", *ORIGIN_TERMS)
_BESIDE_SAMPLING = frozenset([*_REPORTING, *_OF_A_RUN, *_OF_AN_ORIGIN, "n"])
_SAMPLING = frozenset(setting.name for setting in fields(SamplingParams))
_ALIASES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
CALL_SETTINGS = frozenset([*_SAMPLING, *_ALIASES, *NEUTRAL_SAMPLING, *_BESIDE_SAMPLING])


def given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are not None. They are checked here, so that an error points at the user's line."""
    settings = {_ALIASES.get(name, name): value for name, value in settings.items() if value is not None}
    origin_with(settings)
    for name in settings.keys() & {"hints", "chat_template_kwargs"}:
        if not isinstance(settings[name], Mapping):
            raise ValueError(f"{name} must be a dict, not {settings[name]!r}")
        settings[name] = deepcopy(dict(settings[name]))  # The call may be made later, on another thread.
    require_integer("n", settings.get("n", 1), 1)
    if settings.get("n", 1) > MAX_SAMPLES:
        raise ValueError(f"n must be at most {MAX_SAMPLES}, not {settings['n']}")
    sampling = request_with(settings).sampling
    return settings | {name: getattr(sampling, name) for name in _SAMPLING & settings.keys()}


def given_to_call(settings: Mapping[str, Any]) -> dict[str, Any]:
    for name in _OF_A_RUN:
        if settings.get(name) is not None:
            raise ValueError(f"{name} holds for a whole run: give it to run or run_batch")
    return given(settings)


def request_with(settings: Mapping[str, Any]) -> GenerateRequest:
    """A request that still lacks its prompt and its origin."""
    logprobs = bool(settings.get("return_logprob"))
    start = settings.get("logprob_start_len", -1)
    return GenerateRequest(
        "",
        SamplingParams.from_dict({name: settings[name] for name in settings if name not in _BESIDE_SAMPLING}),
        logprobs=logprobs,
        prompt_logprobs_from=start if logprobs and start != -1 else None,
        alternatives=settings.get("top_logprobs_num", 0),
        chat_template_kwargs=settings.get("chat_template_kwargs", {}),
    )


def origin_with(settings: Mapping[str, Any], program: str | None = None, turn: int = 0) -> Origin:
    return Origin(program, turn, **{name: settings[name] for name in _OF_AN_ORIGIN if name in settings})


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
