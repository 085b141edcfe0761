"""What a layer keeps of earlier tokens. The pool, its capacity and the roofline all read this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

UNBOUNDED = 2**30
STATE_NUMBER_BYTES = 4
# Windows are freed only if laying the layers out for that makes a token at most this much larger.
MOST_PADDING = 1.25
# The running sequences' states lie beside the pool, and take up to this share of its size.
STATES_SHARE, FEWEST_STATES, MOST_STATES = 0.5, 8, 256


@dataclass(frozen=True)
class LayerCache:
    """This base class keeps nothing, as a layer that is only an MLP does."""

    @property
    def reach(self) -> int:
        """How many positions' slots a token reads, its own included."""
        return 0

    @property
    def numbers_per_token(self) -> int:
        return math.prod(self.pool_shape(1))

    @property
    def state_bytes(self) -> int:
        """What each sequence needs, whatever its length."""
        return 0

    def pool_shape(self, slots: int) -> tuple[int, ...]:
        return 0, 0, slots, 0


@dataclass(frozen=True)
class FullCache(LayerCache):
    """The key and the value of every token."""

    kv_heads: int
    head_size: int

    @property
    def reach(self) -> int:
        return UNBOUNDED

    def pool_shape(self, slots: int) -> tuple[int, ...]:
        return 2, self.kv_heads, slots, self.head_size


@dataclass(frozen=True)
class WindowCache(FullCache):
    """Only the last `window` tokens are read, so the older ones' keys can be freed."""

    window: int

    @property
    def reach(self) -> int:
        return self.window


@dataclass(frozen=True)
class LatentCache(LayerCache):
    """One vector for every token, from which all heads get their keys and values."""

    size: int

    @property
    def reach(self) -> int:
        return UNBOUNDED

    def pool_shape(self, slots: int) -> tuple[int, ...]:
        return 1, 1, slots, self.size


@dataclass(frozen=True)
class StateCache(LayerCache):
    """A recurrent layer's tensors of these shapes, in float32, which sum up all the tokens so far."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def state_bytes(self) -> int:
        return STATE_NUMBER_BYTES * sum(map(math.prod, self.shapes))


@dataclass(frozen=True)
class PoolLayout:
    """How the layers share one pool of equal slots, each of which holds a token in all the full layers."""

    slot_bytes: int = 1
    window: int = 0
    """The longest window, or 0 if all keys are kept."""
    window_slots: int = 0
    """How many more slots a token takes for as long as its window layers' keys are kept."""
    state_bytes: int = 0

    @classmethod
    def of(cls, caches: Sequence[LayerCache], number_bytes: float, *, frees_windows: bool) -> "PoolLayout":
        windows = [cache for cache in caches if isinstance(cache, WindowCache)]
        whole, windowed = (sum(cache.numbers_per_token for cache in some) for some in (caches, windows))
        if not whole:
            raise ValueError("a model needs at least one layer of attention")
        full, state_bytes = whole - windowed, sum(cache.state_bytes for cache in caches)
        if frees_windows and windows and full:
            slots = math.ceil(windowed / full)
            if (1 + slots) * full <= MOST_PADDING * whole:
                return cls(int(full * number_bytes), max(one.window for one in windows), slots, state_bytes)
        return cls(int(whole * number_bytes), state_bytes=state_bytes)

    @property
    def has_checkpoints(self) -> bool:
        return bool(self.window or self.state_bytes)

    @property
    def token_slots(self) -> int:
        """The slots of a token with all its keys. `kv_tokens` counts such tokens."""
        return 1 + self.window_slots

    @property
    def token_bytes(self) -> int:
        return self.token_slots * self.slot_bytes

    @property
    def checkpoint_slots(self) -> int:
        """The slots of one copy of all the recurrent layers' state."""
        return math.ceil(self.state_bytes / self.slot_bytes)

    def state_slots(self, kv_tokens: int, max_running: int | None) -> int:
        """How many sequences of a recurrent model can run at once."""
        if not self.state_bytes:
            return 0
        fitting = int(STATES_SHARE * kv_tokens * self.token_bytes / self.state_bytes)
        return min(max(fitting, FEWEST_STATES), max_running or MOST_STATES)

    def tokens_in(self, free_bytes: float, max_running: int | None = None) -> int:
        """The largest pool that fits with its state slots."""
        states = self.state_slots(int(free_bytes / (1 + STATES_SHARE) / self.token_bytes), max_running)
        return int(max(free_bytes - states * self.state_bytes, 0) // self.token_bytes)


DENSE = PoolLayout()
