"""The sizes of the part of a layer that mixes tokens: attention of some kind, or a recurrence."""

from dataclasses import dataclass, replace
from typing import Self

from sglang_repro.inputs.layer_cache import FullCache, LatentCache, LayerCache, StateCache, WindowCache

Shape = tuple[int, int]
"""A matrix's outputs and inputs."""


@dataclass(frozen=True)
class Mixer:
    """This base class mixes nothing, and stands for a layer that is only an MLP."""

    heads: int = 0
    head_size: int = 0

    @property
    def cache(self) -> LayerCache:
        return LayerCache()

    def matrices(self, hidden: int) -> list[Shape]:
        return []

    def on_one_of(self, ranks: int) -> Self:
        """The largest share that tensor parallelism gives a rank."""
        return replace(self, heads=-(-self.heads // ranks))


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    kv_heads: int
    window: int | None = None
    is_gated: bool = False
    """Whether a gate as large as the query is projected with it."""

    @property
    def cache(self) -> LayerCache:
        sizes = self.kv_heads, self.head_size
        return WindowCache(*sizes, self.window) if self.window else FullCache(*sizes)

    def matrices(self, hidden: int) -> list[Shape]:
        projected = self.heads * (1 + self.is_gated) + 2 * self.kv_heads
        return [(projected * self.head_size, hidden), (hidden, self.heads * self.head_size)]

    def on_one_of(self, ranks: int) -> Self:
        return replace(super().on_one_of(ranks), kv_heads=-(-self.kv_heads // ranks))


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    """DeepSeek's. `head_size` is a key's, with its rotated part. Every rank holds the whole latent."""

    rotated_size: int
    value_size: int
    query_rank: int
    latent_size: int
    index_heads: int = 0
    """The heads of an indexer, which scores all keys so that attention reads only the best `index_keys`."""
    index_size: int = 0
    index_keys: int = 0

    @property
    def cache(self) -> LayerCache:
        return LatentCache(self.latent_size + self.rotated_size + self.index_size)

    def matrices(self, hidden: int) -> list[Shape]:
        down = self.query_rank + self.cache.numbers_per_token + self.index_heads
        queries = self.heads * self.head_size + self.index_heads * self.index_size
        up = self.heads * (self.head_size - self.rotated_size + self.value_size)
        out = hidden, self.heads * self.value_size
        return [(down, hidden), (queries, self.query_rank or hidden), (up, self.latent_size), out]


@dataclass(frozen=True, kw_only=True)
class Recurrence(Mixer):
    """A short convolution, then a matrix of state for each head: the gated delta rule, or Mamba 2.

    `heads` and `head_size` are the values'. Mamba's groups are the key heads. Without keys it is a
    convolution alone.
    """

    key_heads: int
    key_size: int
    kernel: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.head_size

    @property
    def cache(self) -> LayerCache:
        convolution, state = (self.kernel - 1, self.channels), (self.heads, self.key_size, self.head_size)
        return StateCache((convolution, state) if self.key_size else (convolution,))

    def matrices(self, hidden: int) -> list[Shape]:
        values = self.heads * self.head_size
        return [(self.channels + values + 2 * self.heads, hidden), (hidden, values)]

    def on_one_of(self, ranks: int) -> Self:
        return replace(super().on_one_of(ranks), key_heads=-(-self.key_heads // ranks))


def pairs_within(length: int, window: int) -> int:
    """How many pairs of a query and a key attention computes, in a text of this length."""
    growing = min(length, window)
    return growing * (growing + 1) // 2 + (length - growing) * window
