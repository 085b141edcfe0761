"""What a program appends to its state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sglang_repro.protocol import Visual

# Patterns for plain values, under the names that SGLang's programs import from here.
REGEX_INT = "-?(0|[1-9][0-9]*)"
REGEX_FLOAT = REGEX_INT + r"(\.[0-9]+)?"
REGEX_BOOL = "(True|False)"
REGEX_STR = r'"[^"\\\x00-\x1f]*"'


class Expression:
    def __add__(self, other: str | Expression) -> Expression:
        return Series((*statements(self), *statements(other)))

    def __radd__(self, other: str) -> Expression:
        return Series((*statements(other), *statements(self)))

    def __format__(self, form: str) -> str:
        raise TypeError("gen, select and roles cannot stand inside an f-string; join them to text with +")


@dataclass(frozen=True)
class Text(Expression):
    text: str


@dataclass(frozen=True)
class Show(Expression):
    """An image or a video."""

    visual: Visual


@dataclass(frozen=True)
class Gen(Expression):
    name: str | None
    settings: Mapping[str, Any]
    """The settings given to this call. The run supplies the rest."""
    dtype: str | None = None
    thinks_apart: bool = False
    """Only its answer is appended, and its thinking goes into its `meta_info`."""
    reasoning_parser: str | None = None


@dataclass(frozen=True)
class KeepThought(Expression):
    """Keeps the thinking of the `Gen` before it as a variable."""

    name: str


@dataclass(frozen=True)
class Select(Expression):
    name: str | None
    choices: tuple[str, ...]
    rule: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Only those that belong to an `Origin` have an effect."""


@dataclass(frozen=True)
class Pause(Expression):
    seconds: float


@dataclass(frozen=True)
class RoleBegin(Expression):
    role: str


@dataclass(frozen=True)
class RoleEnd(Expression):
    role: str


@dataclass(frozen=True)
class ScopeBegin(Expression):
    pass


@dataclass(frozen=True)
class ScopeEnd(Expression):
    """Keeps the text since the matching `ScopeBegin` as a variable."""

    name: str


@dataclass(frozen=True)
class Series(Expression):
    parts: tuple[Expression, ...]


def statements(value: object) -> tuple[Expression, ...]:
    """The steps that appending `value` takes, in order."""
    if isinstance(value, str):
        return (Text(str.__str__(value)),)  # Without the methods of a subclass, which are a user's code.
    if isinstance(value, Series):
        return value.parts
    if isinstance(value, Expression):
        return (value,)
    raise TypeError(f"a program can append text, an image, gen, select or a role, not {type(value).__name__}")


def variable_name(statement: Expression) -> str | None:
    return statement.name if isinstance(statement, Gen | Select | ScopeEnd | KeepThought) else None
