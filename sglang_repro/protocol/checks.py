"""Checks of users' settings, which raise an error that names the setting."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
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


def is_finite_number(value: object) -> bool:
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # An integer that no float can hold.
        return False


def require_number(name: str, value: Any, least: float = 0, most: float = math.inf) -> None:
    if not is_finite_number(value) or not least <= value <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a number {limits}, not {value!r}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")


def require_choice(name: str, value: object, known: Iterable[str]) -> None:
    if value not in (known := tuple(known)):
        shown = value if isinstance(value, str) else repr(value)  # A torch.device prints as a known name.
        raise ValueError(f"{name}={shown} is not known; choose {', '.join(known)}")


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start}") from None


def without_neutral(settings: Mapping[str, Any], neutral: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the settings that ask for nothing, and refuse by name those of `neutral` that do."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name in neutral.keys() & given.keys():
        value = given.pop(name)
        if (list(value) if isinstance(value, tuple) else value) != neutral[name]:
            raise Unsupported(f"{name} is not implemented; leave it out, or set it to {neutral[name]!r}")
    return given
