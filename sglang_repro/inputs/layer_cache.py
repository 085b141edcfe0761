"""What a layer keeps of earlier tokens. The pool, its capacity and the roofline all read this."""

from dataclasses import dataclass

UNBOUNDED = 2**30


@dataclass(frozen=True)
class FullCache:
    """The key and the value of every token."""

    kv_heads: int
    head_size: int

    @property
    def reach(self) -> int:
        """How many positions a token sees, itself included."""
        return UNBOUNDED

    @property
    def numbers_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_size

    def pool_shape(self, slots: int) -> tuple[int, ...]:
        return 2, self.kv_heads, slots, self.head_size


@dataclass(frozen=True)
class WindowCache(FullCache):
    """Only the last `window` tokens are read. The older ones keep their slots, for the prefix tree."""

    window: int

    @property
    def reach(self) -> int:
        return self.window


LayerCache = FullCache | WindowCache
