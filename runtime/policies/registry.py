"""Every policy by name, and how a setting becomes a policy."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from sglang_repro.runtime.policies.base import EvictionPolicy, SchedulePolicy
from sglang_repro.runtime.policies.checkpoints.basic import EndsAndBranches
from sglang_repro.runtime.policies.eviction.adaptive import Adaptive
from sglang_repro.runtime.policies.eviction.basic import (
    FirstInFirstOut,
    LeastFrequentlyUsed,
    LeastRecentlyUsed,
)
from sglang_repro.runtime.policies.eviction.belady import Belady
from sglang_repro.runtime.policies.eviction.next_use import NextUse
from sglang_repro.runtime.policies.eviction.slru import SegmentedLru
from sglang_repro.runtime.policies.eviction.ttl import TimeToLive
from sglang_repro.runtime.policies.routing.base import RouterPolicy
from sglang_repro.runtime.policies.routing.basic import LeastPrefill, PowerOfTwo, RoundRobin, SessionAffinity
from sglang_repro.runtime.policies.routing.cache_aware import CacheAware
from sglang_repro.runtime.policies.routing.kv_cost import KvCost
from sglang_repro.runtime.policies.routing.prefix import PrefixRouter
from sglang_repro.runtime.policies.scheduling.basic import (
    FirstComeFirstServed,
    LongestPrefixMatch,
    RandomOrder,
)
from sglang_repro.runtime.policies.scheduling.fair_lpm import FairLongestPrefixMatch
from sglang_repro.runtime.policies.scheduling.k_lpm import KLongestPrefixMatch
from sglang_repro.runtime.policies.scheduling.las import LeastAttainedService

SCHEDULE_POLICIES: Mapping[str, Callable[..., SchedulePolicy]] = {
    "lpm": LongestPrefixMatch,
    "fcfs": FirstComeFirstServed,
    "random": RandomOrder,
    "las": LeastAttainedService,
    "fair_lpm": FairLongestPrefixMatch,
    "k_lpm": KLongestPrefixMatch,
}
EVICTION_POLICIES: Mapping[str, Callable[..., EvictionPolicy]] = {
    "lru": LeastRecentlyUsed,
    "lfu": LeastFrequentlyUsed,
    "fifo": FirstInFirstOut,
    "slru": SegmentedLru,
    "next_use": NextUse,
    "ttl": TimeToLive,
    "adaptive": Adaptive,
    "belady": Belady,
}
ROUTERS: Mapping[str, Callable[..., RouterPolicy]] = {
    "prefix": PrefixRouter,
    "round_robin": RoundRobin,
    "least_prefill": LeastPrefill,
    "power_of_two": PowerOfTwo,
    "session": SessionAffinity,
    "cache_aware": CacheAware,
    "kv_cost": KvCost,
}

_BUILT_IN: Mapping[str, Mapping[str, Callable[..., Any]]] = {
    "schedule": SCHEDULE_POLICIES,
    "eviction": EVICTION_POLICIES,
    "router": ROUTERS,
    "checkpoints": {"auto": EndsAndBranches},
}
_METHODS = {
    "schedule": ["priority"],
    "eviction": ["priority", "on_insert", "on_hit", "on_evict"],
    "router": ["choose", "on_reset", "on_first_token", "on_finish", "on_program_end"],
    "checkpoints": ["positions", "at_end"],
}


def build_policy(setting: str, choice: Any, params: Mapping[str, Any] | None, seed: int) -> Any:
    """A policy from its name, its class, the dotted path of its class, or itself."""
    built_in = _BUILT_IN[setting]
    if choice in ("random", "power_of_two"):
        params = {"seed": seed, **(params or {})}
    try:
        found = (built_in.get(choice) or pkgutil.resolve_name(choice)) if isinstance(choice, str) else choice
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{setting}={choice} is neither one of {', '.join(built_in)} "
            f"nor a class that can be built: {error}"
        ) from error
    is_class = isinstance(found, type)
    if params and not is_class:
        raise ValueError(f"{setting}_params go with a policy's name or class, and this one is built already")
    try:
        policy = found(**(params or {})) if is_class else found
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{setting}={choice} is no class that can be built "
            f"with {setting}_params={dict(params or {})}: {error}"
        ) from error
    if not all(hasattr(policy, method) for method in _METHODS[setting]):
        raise ValueError(f"{setting}={choice} lacks methods of {setting.title().removesuffix('s')}Policy")
    return policy
