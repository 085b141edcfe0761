"""The class that a router inherits from, and what it is told of a call and of the replicas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sglang_repro.protocol import Clock, Origin


@dataclass(eq=False, slots=True)
class RoutedCall:
    tokens: list[int]
    """Its prompt. Where a salt, an adapter or an image keeps it apart from others, a token is negative."""
    origin: Origin
    max_new_tokens: int
    sent_at: float
    replica: int = -1
    """The `number` of the one that was chosen."""
    cached_tokens: int = 0
    """What that one was thought to hold of it."""
    first_token_at: float | None = None
    output_tokens: int | None = None
    """Once it has ended, unless it failed or was cancelled."""


class ReplicaState(NamedTuple):
    """As the router knows it, from what it has sent and what has come back."""

    number: int
    """Unlike its place in the list, this stays the same if another replica dies."""
    calls: int
    """The calls that it has in flight."""
    queued_tokens: int
    """The uncached prompt tokens of the calls that have no first token yet."""
    active_tokens: int
    """The prompt tokens of the calls in flight, with a shared prefix counted once."""
    free_tokens: int
    """What those leave of the pool."""
    eviction_age_s: float
    """Since the last use of what it evicted last. Infinite before its first eviction."""
    last_call: int
    """The count of all calls placed, as it was when this one last got a call."""
    cached_tokens: int
    """Of this call's prompt. A prompt counts from when it is sent, so calls that come together stay so."""
    cached_age_s: float
    """Since the last use of the end of that prefix."""
    shared_tokens: int
    """The part of that prefix that is among the `active_tokens`."""
    sharers: int
    """The calls in flight that use all of that part."""


class RouterPolicy:
    """One method runs at a time, and every `on_` hook is optional."""

    _clock: Clock
    _kv_tokens: int

    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        """An index into `replicas`, which has those that are alive."""
        raise NotImplementedError(f"{type(self).__name__} must define choose(call, replicas)")

    def on_reset(self) -> None:
        """The caches are empty and nothing runs: at the start, and after a flush."""

    def on_first_token(self, call: RoutedCall) -> None:
        """For a call that writes nothing, such as a `select`, this comes just before its end."""

    def on_finish(self, call: RoutedCall) -> None:
        """It ended, failed or was cancelled."""

    def on_program_end(self, program: str) -> None:
        """No more calls will come with this `origin.program`."""

    def now(self) -> float:
        """Seconds on the engine's clock, which is virtual in the simulator."""
        return self._clock.now()

    def pool_tokens(self) -> int:
        """The size of each replica's pool."""
        return self._kv_tokens


def cheapest(replicas: Sequence[ReplicaState], cost: Callable[[ReplicaState], float]) -> int:
    """Among equals, the one with the fewest calls, and then the one that has waited longest for a call."""
    ranks = [(cost(one), one.calls, one.last_call) for one in replicas]
    return ranks.index(min(ranks))


def require_amounts(**params: object) -> None:
    for name, value in params.items():
        if not isinstance(value, int | float) or not value >= 0:
            raise ValueError(f"{name} must be a number of at least 0, not {value!r}")
