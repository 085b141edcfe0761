"""What the operations take beside activations: weights, and a layer's part of the KV pool."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

Linear = Any
"""A matrix and its bias, as `Kernels.pack` has laid them out."""


@dataclass(frozen=True)
class QuantisedTable:
    """An embedding that is kept only as a packed matrix, which a tied head then shares."""

    layer: Linear
    rows: Callable[[Tensor], Tensor]

    def __getitem__(self, tokens: Tensor) -> Tensor:
        return self.rows(tokens)


Table = Tensor | QuantisedTable


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Norm(NamedTuple):
    gain: Tensor
    epsilon: float
    bias: Tensor | None = None
    """LayerNorm's."""


class Rope(NamedTuple):
    frequencies: Tensor
    gain: float

    def cos_and_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self.frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain


class Experts(NamedTuple):
    """A mixture of gated MLPs, of which each token takes `per_token`."""

    router: Linear
    gate_up: list[Linear]
    down: list[Linear]
    per_token: int


class PagedCache(NamedTuple):
    pool: Tensor
    """One layer's [keys or values, KV head, slot, head size]."""
    plan: Any
    """Which slots each row of the batch writes and reads, from `Kernels.plan`."""
    window: int
    """How many positions a token sees, itself included."""

    @property
    def positions(self) -> Tensor:
        positions: Tensor = self.plan.positions
        return positions
