"""The calls that a program is written in."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from sglang_repro.inputs.images import DEFAULT_FRAMES, read_image, read_video
from sglang_repro.lang.choices import GREEDY, MEAN, RULES, UNCONDITIONAL
from sglang_repro.lang.ir import REGEX_STR, Expression, Gen, Pause, RoleBegin, RoleEnd, Select, Show
from sglang_repro.lang.settings import given_to_call
from sglang_repro.protocol import ScoreRequest, Unsupported, require_choice, require_number

# SGLang's names for the rules of `select`.
token_length_normalized = MEAN
unconditional_likelihood_normalized = UNCONDITIONAL
greedy_token_selection = GREEDY

# A model that may not write the `%` or the full stop after a number writes more digits instead. So it writes
# on freely to a stop, and the interpreter keeps the number.
_STARTS_AS_NUMBER = r"-?[0-9][\s\S]*"
_DTYPES: dict[str, dict[str, Any]] = {
    "int": {"regex": _STARTS_AS_NUMBER, "stop": (" ", "\n", ",", ".")},
    "float": {"regex": _STARTS_AS_NUMBER, "stop": (" ", "\n", ",")},
    "bool": {"regex": "True|False"},
    "str": {"regex": REGEX_STR},
}


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    *,
    dtype: type | str | None = None,
    choices: Iterable[str] | None = None,
    choices_method: str | None = None,
    **settings: Any,
) -> Expression:
    """Generate text, and keep it as the variable `name`.

    docs/language.md lists the settings. What is left out comes from the run. With `choices` it is a `select`.
    """
    settings = given_to_call({"max_new_tokens": max_tokens, **settings})
    asked = {"dtype": dtype, "choices": choices} | {
        key: settings.get(key) for key in ("regex", "json_schema")
    }
    if len(forms := [key for key, value in asked.items() if value is not None]) > 1:
        raise ValueError(f"give only one of {' and '.join(forms)}")
    if choices is not None:
        return replace(select(name, choices, choices_method=choices_method or MEAN), settings=settings)
    if dtype is None:
        return Gen(name, settings)
    kind = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    require_choice("dtype", kind, _DTYPES)
    return Gen(name, settings | _DTYPES[kind], kind)


gen_int, gen_string = partial(gen, dtype=int), partial(gen, dtype=str)


def select(
    name: str | None = None, choices: Iterable[str] = (), temperature: float = 0.0, choices_method: str = MEAN
) -> Select:
    """Append the likeliest choice, and keep it as the variable `name`."""
    if isinstance(choices, str):
        raise ValueError(f"choices must be a list of strings, not the one string {choices!r}")
    require_choice("choices_method", choices_method, RULES)
    if temperature:
        raise Unsupported("select does not sample; leave its temperature at 0")
    return Select(name, tuple(map(str.__str__, ScoreRequest("", tuple(choices)).options)), choices_method)


def pause(seconds: float) -> Expression:
    """Hold back what follows, as a tool or a user would. It waits on the back end's clock."""
    require_number("the seconds of a pause", seconds)
    return Pause(float(seconds))


def image(source: Any) -> Expression:
    """From a path, bytes, a data URL or a PIL image."""
    return Show(read_image(source))


def video(source: Any, num_frames: int = DEFAULT_FRAMES) -> Expression:
    """Evenly spaced frames, from a path, bytes, a data URL or a list of images."""
    return Show(read_video(source, num_frames))


def in_role(role: str, content: str | Expression) -> Expression:
    return RoleBegin(role) + content + RoleEnd(role)


def system(content: str | Expression = "") -> Expression:
    return in_role("system", content)


def user(content: str | Expression = "") -> Expression:
    return in_role("user", content)


def assistant(content: str | Expression = "") -> Expression:
    return in_role("assistant", content)


system_begin, system_end = partial(RoleBegin, "system"), partial(RoleEnd, "system")
user_begin, user_end = partial(RoleBegin, "user"), partial(RoleEnd, "user")
assistant_begin, assistant_end = partial(RoleBegin, "assistant"), partial(RoleEnd, "assistant")
