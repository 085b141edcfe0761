"""The engine's settings, and the parts that they name."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from sglang_repro.protocol import require_flag, require_integer
from sglang_repro.runtime.cache.ablations import BlockTable, NoCache
from sglang_repro.runtime.cache.eviction import (
    EvictionPolicy,
    FirstInFirstOut,
    LeastFrequentlyUsed,
    LeastRecentlyUsed,
)
from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.pool import SlotPool
from sglang_repro.runtime.cache.radix import RadixTree
from sglang_repro.runtime.scheduling.policies import (
    FirstComeFirstServed,
    LongestPrefixMatch,
    RandomOrder,
    SchedulePolicy,
)
from sglang_repro.runtime.scheduling.scheduler import Scheduler

INDEXES: Mapping[str, type[PrefixIndex]] = {"radix": RadixTree, "table": BlockTable, "none": NoCache}
EVICTION_POLICIES = {"lru": LeastRecentlyUsed, "lfu": LeastFrequentlyUsed, "fifo": FirstInFirstOut}


@dataclass(frozen=True)
class EngineOptions:
    """Described in docs/engine.md."""

    cache: str = "radix"
    schedule: str | type | SchedulePolicy = "lpm"
    eviction: str | type | EvictionPolicy = "lru"
    kernels: str = "auto"
    kv_tokens: int | None = None
    step_tokens: int = 512
    tree_attention: bool = True
    jump_forward: bool = True
    jump_tokens: str = "append"
    fsm_cache: bool = True
    split_images: bool = True
    random_weights: bool = False
    shape: Mapping[str, Any] | None = None
    lockstep: bool = False
    device: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.cache, str) or self.cache not in INDEXES:
            raise ValueError(f"cache={self.cache} is not known; choose {', '.join(INDEXES)}")
        if self.device not in ("auto", "cpu"):
            raise ValueError(f"device={self.device} is not implemented; the engine runs on the CPU")
        if self.kv_tokens is not None:
            require_integer("kv_tokens", self.kv_tokens, 1)
        require_integer("step_tokens", self.step_tokens, 1)
        require_integer("seed", self.seed)
        if self.jump_tokens not in ("append", "retokenize"):
            raise ValueError(f"jump_tokens={self.jump_tokens} is not known; choose append or retokenize")
        for flag in (
            "tree_attention",
            "jump_forward",
            "fsm_cache",
            "split_images",
            "random_weights",
            "lockstep",
        ):
            require_flag(flag, getattr(self, flag))

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "EngineOptions":
        known = [option.name for option in fields(cls)]
        for name in settings:
            if name not in known:
                raise ValueError(f"unknown engine setting {name!r}; there are {', '.join(known)}")
        return cls(**settings)

    def scheduler_factory(self) -> Callable[[int], Scheduler]:
        """Resolve the policies now, so that a wrong name is refused before any weights are read."""
        schedules: dict[str, Callable[[], Any]] = {
            "lpm": LongestPrefixMatch,
            "fcfs": FirstComeFirstServed,
            "random": partial(RandomOrder, self.seed),
        }
        schedule = _resolve("schedule", self.schedule, schedules, SchedulePolicy)
        eviction = _resolve("eviction", self.eviction, EVICTION_POLICIES, EvictionPolicy)
        index = INDEXES[self.cache]
        return lambda kv_tokens: Scheduler(index(SlotPool(kv_tokens), eviction), schedule, self.step_tokens)


def _resolve(setting: str, choice: Any, built_in: Mapping[str, Callable[[], Any]], protocol: type) -> Any:
    """A policy from its name, its class, the dotted path of its class, or itself."""
    if isinstance(choice, str) and choice in built_in:
        return built_in[choice]()
    try:
        found = pkgutil.resolve_name(choice) if isinstance(choice, str) else choice
        policy = found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{setting}={choice} is neither one of {', '.join(built_in)} "
            f"nor a class that can be built: {error}"
        ) from error
    if not isinstance(policy, protocol):
        raise ValueError(f"{setting}={choice} lacks methods of {protocol.__name__}")
    return policy
