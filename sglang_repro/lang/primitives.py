"""The calls that a program is written in."""

from collections.abc import Iterable
from typing import Any

from sglang_repro.lang.ir import Expression, Gen, Select
from sglang_repro.protocol import SamplingParams, ScoreRequest


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    *,
    choices: Iterable[str] | None = None,
    return_logprob: bool = False,
    **sampling: Any,
) -> Expression:
    """Generate text, and keep it as the variable `name`.

    Takes `temperature`, `top_p`, `top_k`, `seed`, `stop` and `ignore_eos`. What is left out comes from the
    run. With `choices` it is a `select`.
    """
    if choices is not None:
        return select(name, choices)
    settings = {"max_new_tokens": max_tokens, **sampling}
    SamplingParams.from_dict(settings)  # Refuse a bad setting at the line that has it.
    return Gen(name, {key: value for key, value in settings.items() if value is not None}, return_logprob)


def select(name: str | None = None, choices: Iterable[str] = ()) -> Expression:
    """Append the choice whose tokens have the highest mean log-probability, and keep it as `name`."""
    if isinstance(choices, str):
        raise ValueError(f"choices must be a list of strings, not the one string {choices!r}")
    return Select(name, ScoreRequest("", tuple(choices)).options)
