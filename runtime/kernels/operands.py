"""What the operations take beside activations: weights, and a layer's part of the KV pool."""

from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Gelu = Literal["tanh", "erf", "quick"]
Gate = Literal["sigmoid", "silu", Gelu]


class Matrix(ABC):
    """A weight and its bias, packed once in some format."""

    outputs: int

    @abstractmethod
    def multiply(self, x: Tensor) -> Tensor:
        """x Wᵀ + b"""

    def __getitem__(self, rows: Tensor) -> Tensor:
        """A quantised embedding is kept only as a matrix, which a tied head then shares."""
        raise NotImplementedError


class Format(Protocol):
    """A subclass of `Matrix` that packs [outputs, inputs] as it is made."""

    def __call__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Matrix: ...

    def bytes_each(self, dtype: torch.dtype) -> float:
        """The bytes that one weight takes, if the engine's precision is `dtype`."""


Table = Tensor | Matrix


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Norm(NamedTuple):
    gain: Tensor
    epsilon: float
    bias: Tensor | None = None
    """Only LayerNorm has one."""


class Rope(NamedTuple):
    frequencies: Tensor
    """One for each pair of numbers. If they are too few for a head, the rest of it is not rotated."""
    gain: float

    def cos_and_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self.frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """[row, head, head size]"""
        cos, sin = (table[:, None] for table in self.cos_and_sin(positions))
        pairs = self.frequencies.shape[-1]
        a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


class Experts(NamedTuple):
    """A mixture of gated MLPs, of which each token takes `per_token`."""

    router: Matrix
    gate_up: list[Matrix]
    down: list[Matrix]
    per_token: int


class DeltaRule(NamedTuple):
    """A token's gate `a` lets a head's state decay by exp(-rate * softplus(a + bias))."""

    key_heads: int
    """Each key head serves an equal number of neighbouring value heads."""
    rates: Tensor
    biases: Tensor


class Scoring(NamedTuple):
    """How attention turns a query's products with the keys into weights."""

    scale: float | None = None
    """None stands for 1 over the square root of the head size."""
    soft_cap: float | None = None
    """A score s becomes cap * tanh(s / cap)."""
    sinks: Tensor | None = None
    """For each query head, in float32, one more score in the softmax, which has no value."""


PLAIN_SCORING = Scoring()


class PagedCache(NamedTuple):
    pool: Tensor
    """One layer's [keys or values, KV head, slot, head size]."""
    plan: Any
    """Which slots each row of the batch writes and reads, from `Kernels.plan`."""
    window: int
    """How many positions a token sees, itself included."""
    wanted_rows: Tensor | None = None
    """In the last layer, the only rows that have a use once their KV is written."""
    places: Tensor | None = None
    """If set, the layer keeps a slot's key and value at `places[slot]` of a pool that it shares with others.
    What lies behind the window may be anything."""

    @property
    def positions(self) -> Tensor:
        positions: Tensor = self.plan.positions
        return positions


class RecurrentCache(NamedTuple):
    states: list[Tensor]
    """The convolution's [state slot, token, channel], and the delta rule's [state slot, head, key, value]."""
    plan: Any
    """Which state slots the rows of the batch go from and to."""
    wanted_rows: Tensor | None = None


class PlacedPool(NamedTuple):
    pool: Tensor
    places: Tensor


LayerPool = Tensor | PlacedPool | list[Tensor]
"""A list holds a recurrent layer's states."""


def layer_cache(own: LayerPool, plan: Any, reach: int, wanted_rows: Tensor | None = None) -> Any:
    """A `PagedCache` or a `RecurrentCache`: the layer knows which."""
    if isinstance(own, list):
        return RecurrentCache(own, plan, wanted_rows)
    pool, places = own if isinstance(own, PlacedPool) else (own, None)
    return PagedCache(pool, plan, reach, wanted_rows, places)
