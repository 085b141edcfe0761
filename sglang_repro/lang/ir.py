"""What a program appends to its state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


class Expression:
    def __add__(self, other: str | Expression) -> Expression:
        return Series((*statements(self), *statements(other)))

    def __radd__(self, other: str) -> Expression:
        return Series((*statements(other), *statements(self)))


@dataclass(frozen=True)
class Text(Expression):
    text: str


@dataclass(frozen=True)
class Gen(Expression):
    name: str | None
    settings: Mapping[str, Any]
    """The sampling settings given to this call. The run supplies the rest."""
    return_logprob: bool = False


@dataclass(frozen=True)
class Select(Expression):
    name: str | None
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Series(Expression):
    parts: tuple[Expression, ...]


def statements(value: object) -> tuple[Expression, ...]:
    """The steps that appending `value` takes, in order."""
    if isinstance(value, str):
        return (Text(value),)
    if isinstance(value, Series):
        return value.parts
    if isinstance(value, Expression):
        return (value,)
    raise TypeError(f"a program can append text, gen or select, not {type(value).__name__}")
