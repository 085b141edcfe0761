"""One forward pass as plain data: what the scheduler hands to a model runner, and what comes back."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from sglang_repro.protocol import TokenLogprob


@dataclass(frozen=True)
class Draw:
    """How to pick the next token. The seed is for this one draw, so no runner keeps random state."""

    temperature: float
    top_p: float
    top_k: int
    seed: int
    allowed: bytes | None = None
    """A bit for each token, lowest first."""


@dataclass(frozen=True)
class Readout:
    """A position whose logits are needed, and what for."""

    position: int
    targets: tuple[int, ...] = ()
    """Tokens whose log-probability, as the next token, is wanted."""
    draw: Draw | None = None
    alternatives: int | None = None
    """How many likeliest tokens to list with each log-probability; None if a draw needs none."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one sequence, of which the first is at position `start`."""

    tokens: list[int]
    start: int
    slots: array[int]
    """The slot of every position up to the chunk's end."""
    write_from: int
    """Earlier positions have their KV in the pool already, and run only for their logits."""
    readouts: list[Readout] = field(default_factory=list)
    pictures: Sequence[Any] = ()
    """What the negative tokens stand for. Only the runner looks inside."""
    follows: int | None = None
    """If set, its one token is not known yet: it is what the step before draws at this readout."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Reading:
    """The answer to a readout. `logprobs` has the targets', then the drawn token's if it was asked for."""

    drawn: int | None = None
    logprobs: tuple[TokenLogprob, ...] = ()


class Runner(Protocol):
    """Executes steps: a model, or a cost model in its place."""

    def run(self, chunks: Sequence[Chunk]) -> list[list[Reading]]:
        """Return, for each chunk, a reading for each of its readouts."""


Pending = Callable[[], list[list[Reading]]]
"""Waits for a step's readings."""


class Launcher(Runner, Protocol):
    """A runner whose steps go on by themselves, in order, as on a GPU."""

    def launch(self, chunks: Sequence[Chunk]) -> Pending: ...
