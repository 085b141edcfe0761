"""How tokens are picked, and where an output ends."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from sglang_repro.protocol.checks import (
    is_finite_number,
    require_flag,
    require_integer,
    require_number,
    without_neutral,
)

# Settings that clients send unasked. They are not implemented, and pass only at the value that does nothing.
NEUTRAL_SAMPLING: Mapping[str, Any] = {
    "n": 1,
    "no_stop_trim": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
}
# Settings that not every back end has.
EXTRA_SAMPLING = (
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "min_p"),
    *("min_new_tokens", "stop_token_ids", "stop_regex", "logit_bias"),
)
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int = 128
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    """0 is greedy too."""
    top_k: int = -1
    """-1 is no limit."""
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    regex: str | None = None
    json_schema: str | None = None
    """As JSON text."""
    frequency_penalty: float = 0.0
    """Taken off a token's logit for each time that it is in the output."""
    presence_penalty: float = 0.0
    """Taken off once, if it is in the output at all."""
    repetition_penalty: float = 1.0
    """For tokens of the prompt or the output: divides a positive logit, and multiplies a negative one."""
    min_p: float = 0.0
    """Drops tokens that are less than this share as likely as the likeliest."""
    min_new_tokens: int = 0
    """Nothing stops the output before it has this many."""
    stop_token_ids: tuple[int, ...] = ()
    stop_regex: tuple[str, ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Token ids, each with what is added to its logit."""

    def __post_init__(self) -> None:
        require_integer("max_new_tokens", self.max_new_tokens, 0)
        require_number("temperature", self.temperature)
        require_number("top_p", self.top_p, 0, 1)
        if self.top_p == 0:  # Spelled as every back end takes it.
            object.__setattr__(self, "temperature", 0.0)
            object.__setattr__(self, "top_p", 1.0)
        require_integer("top_k", self.top_k)
        if self.top_k < 1 and self.top_k != -1:
            raise ValueError(f"top_k must be at least 1, or -1 for no limit, not {self.top_k}")
        if self.seed is not None:
            require_integer("seed", self.seed)
        self._check_stops()
        self._check_penalties()
        require_flag("ignore_eos", self.ignore_eos)
        for name in ("regex", "json_schema"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be a string, not {getattr(self, name)!r}")
        if self.regex is not None and self.json_schema is not None:
            raise ValueError("give only one of regex and json_schema")

    def _check_stops(self) -> None:
        for name, stops in (("stop", self.stop), ("stop_regex", self.stop_regex)):
            if not isinstance(stops, tuple) or not all(isinstance(stop, str) and stop for stop in stops):
                raise ValueError(
                    f"{name} must be a non-empty string or a list of them, not {reprlib.repr(stops)}"
                )
            if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
                raise ValueError(f"{name} takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
        require_integer("min_new_tokens", self.min_new_tokens, 0)
        if not isinstance(self.stop_token_ids, tuple):
            raise ValueError(f"stop_token_ids must be a list, not {reprlib.repr(self.stop_token_ids)}")
        for token in self.stop_token_ids:
            require_integer("each of stop_token_ids", token, 0)

    def _check_penalties(self) -> None:
        require_number("frequency_penalty", self.frequency_penalty, -2, 2)
        require_number("presence_penalty", self.presence_penalty, -2, 2)
        require_number("min_p", self.min_p, 0, 1)
        if not is_finite_number(self.repetition_penalty) or not 0 < self.repetition_penalty <= 100:
            raise ValueError(
                f"repetition_penalty must be above 0 and at most 100, not {self.repetition_penalty!r}"
            )
        if not isinstance(self.logit_bias, tuple):
            raise ValueError("logit_bias must be a tuple of (token id, bias) pairs; from_dict takes a dict")
        for token, bias in self.logit_bias:
            require_integer("a token id in logit_bias", token, 0)
            require_number("a bias in logit_bias", bias, -100, 100)

    @property
    def has_penalties(self) -> bool:
        """Whether a pick depends on the tokens before it."""
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    def extras(self) -> dict[str, Any]:
        """The settings of EXTRA_SAMPLING that are not at their defaults."""
        values = ((name, getattr(self, name)) for name in EXTRA_SAMPLING)
        return {name: value for name, value in values if value != getattr(SamplingParams, name)}

    @property
    def is_constrained(self) -> bool:
        return self.regex is not None or self.json_schema is not None

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> SamplingParams:
        """Read settings as users write them: None means the default, and `stop` may be one string."""
        if not isinstance(settings, Mapping):
            raise ValueError(f"sampling parameters must be a dict, not {type(settings).__name__}")
        given = without_neutral(settings, NEUTRAL_SAMPLING)
        if "min_tokens" in given:  # OpenAI's routes and the language call it so.
            given["min_new_tokens"] = given.pop("min_tokens")
        known = [setting.name for setting in fields(cls)]
        for name in given:
            if name not in known:
                raise ValueError(f"unsupported sampling parameter {name!r}; there are {', '.join(known)}")
        for name in ("stop", "stop_regex", "stop_token_ids"):
            if isinstance(stop := given.get(name), str | list | set):
                given[name] = (stop,) if isinstance(stop, str) else tuple(stop)
        if "logit_bias" in given:
            given["logit_bias"] = _bias_pairs(given["logit_bias"])
        if not isinstance(schema := given.get("json_schema", ""), str):
            given["json_schema"] = _schema_text(schema)
        sampling = cls(**given)
        if "max_new_tokens" in given and sampling.min_new_tokens > sampling.max_new_tokens:
            raise ValueError(f"min_new_tokens ({sampling.min_new_tokens}) is above max_new_tokens")
        return sampling


def _schema_text(schema: Any) -> str:
    """From a dict, or a Pydantic model."""
    try:
        return json.dumps(schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema must be JSON text, a dict or a Pydantic model: {error}") from None


def _bias_pairs(bias: Any) -> Any:
    """From a mapping or a list of pairs. JSON spells the ids as strings."""
    try:
        pairs = dict(bias).items()
        return tuple(sorted((int(token) if isinstance(token, str) else token, by) for token, by in pairs))
    except (TypeError, ValueError):
        raise ValueError(f"logit_bias must map token ids to numbers, not {reprlib.repr(bias)}") from None
