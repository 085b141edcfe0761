"""Checks of users' settings, which raise an error that names the setting."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from sglang_repro.protocol.errors import Unsupported

# A longer integer overflows a float, and a much longer one cannot even be printed.
_MAX_DIGITS = 300


def require_integer(name: str, value: object, minimum: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    if abs(int(value)) >= 10**_MAX_DIGITS:
        raise ValueError(f"{name} must have at most {_MAX_DIGITS} digits")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")


def without_neutral(settings: Mapping[str, Any], neutral: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the settings that ask for nothing, and refuse by name those of `neutral` that do."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name in neutral.keys() & given.keys():
        value = given.pop(name)
        if (list(value) if isinstance(value, tuple) else value) != neutral[name]:
            raise Unsupported(f"{name} is not implemented; leave it out, or set it to {neutral[name]!r}")
    return given
