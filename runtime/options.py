"""The engine's settings, and the parts that they name."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from sglang_repro.inputs.devices import DTYPES, QUANTIZATIONS
from sglang_repro.protocol import Clock, reasoning_parser, require_flag, require_integer
from sglang_repro.runtime.aliases import in_our_names
from sglang_repro.runtime.cache.ablations import BlockTable, NoCache, ShallowTree
from sglang_repro.runtime.cache.eviction import (
    EvictionPolicy,
    FirstInFirstOut,
    LeastFrequentlyUsed,
    LeastRecentlyUsed,
)
from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.pool import SlotPool
from sglang_repro.runtime.cache.radix import RadixTree
from sglang_repro.runtime.policies.adaptive import Adaptive
from sglang_repro.runtime.policies.belady import Belady
from sglang_repro.runtime.policies.fair_lpm import FairLongestPrefixMatch
from sglang_repro.runtime.policies.k_lpm import KLongestPrefixMatch
from sglang_repro.runtime.policies.las import LeastAttainedService
from sglang_repro.runtime.policies.next_use import NextUse
from sglang_repro.runtime.policies.slru import SegmentedLru
from sglang_repro.runtime.policies.ttl import TimeToLive
from sglang_repro.runtime.scheduling.policies import (
    FirstComeFirstServed,
    LongestPrefixMatch,
    RandomOrder,
    SchedulePolicy,
)
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.waiting import STARVATION_STEPS

INDEXES: Mapping[str, type[PrefixIndex]] = {"radix": RadixTree, "table": BlockTable, "none": NoCache}
SCHEDULE_POLICIES: Mapping[str, Callable[..., SchedulePolicy]] = {
    "lpm": LongestPrefixMatch,
    "fcfs": FirstComeFirstServed,
    "las": LeastAttainedService,
    "fair_lpm": FairLongestPrefixMatch,
    "k_lpm": KLongestPrefixMatch,
}
METHODS = {"schedule": ["priority"], "eviction": ["priority", "on_insert", "on_hit", "on_evict"]}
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
CHOICES = {
    "cache": tuple(INDEXES),
    "kernels": ("auto", "reference", "cpu", "triton", "flashinfer"),
    "jump_tokens": ("append", "retokenize"),
    "device": ("auto", "cpu", "cuda"),
    "dtype": DTYPES,
    "quantization": QUANTIZATIONS,
    "draft": ("none", "lookup"),
    "router": ("prefix", "round_robin"),
}
# A GPU needs a longer step to hide the launches of its kernels.
STEP_TOKENS = {"cpu": 512, "cuda": 4096}


@dataclass(frozen=True)
class EngineOptions:
    """Described in docs/engine.md."""

    cache: str = "radix"
    schedule: str | type | SchedulePolicy = "lpm"
    eviction: str | type | EvictionPolicy = "lru"
    kernels: str = "auto"
    kv_tokens: int | None = None
    step_tokens: int | None = None
    chunked_prefill: bool = True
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
    sampling_seed: int | None = None
    dtype: str = "auto"
    cuda_graphs: bool = True
    overlap: bool = True
    tp: int = 1
    replicas: int = 1
    router: str = "prefix"
    ray_address: str | None = None
    cache_depth: int | None = None
    quantization: str = "none"
    draft: str = "none"
    starvation_steps: int | None = STARVATION_STEPS
    host_kv_tokens: int = 0
    schedule_params: Mapping[str, Any] | None = None
    eviction_params: Mapping[str, Any] | None = None
    lora_paths: Mapping[str, str] | None = None
    reasoning_parser: str | None = None
    mem_fraction_static: float | None = None
    on_evict: Callable[[list[int]], None] | None = None
    """For a router: gets the keys of each evicted leaf's prefix, up to the leaf's first."""

    def __post_init__(self) -> None:
        for name, known in CHOICES.items():
            if (value := getattr(self, name)) not in known:
                raise ValueError(f"{name}={value} is not known; choose {', '.join(known)}")
        for name in ("kv_tokens", "step_tokens", "cache_depth"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), 1)
        if self.starvation_steps is not None:
            require_integer("starvation_steps", self.starvation_steps, 0)
        require_integer("host_kv_tokens", self.host_kv_tokens, 0)
        for name in ("schedule_params", "eviction_params", "lora_paths"):
            if not isinstance(getattr(self, name) or {}, Mapping):
                raise ValueError(f"{name} must map names to values, and is {getattr(self, name)!r}")
        if self.reasoning_parser is not None:
            reasoning_parser(self.reasoning_parser)
        share = self.mem_fraction_static
        if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise ValueError(f"mem_fraction_static must be above 0 and at most 1, not {share!r}")
        require_integer("tp", self.tp, 1)
        require_integer("replicas", self.replicas, 1)
        require_integer("seed", self.seed)
        if self.sampling_seed is not None:
            require_integer("sampling_seed", self.sampling_seed)
        for option in fields(self):
            if option.type is bool:
                require_flag(option.name, getattr(self, option.name))
        if self.cache_depth is not None and self.cache != "radix":
            raise ValueError("cache_depth goes with cache=radix")
        if self.host_kv_tokens and self.cache == "none":
            raise ValueError("host_kv_tokens needs a cache, and cache=none has none")
        if self.lockstep and self.has_replicas:
            raise ValueError("replicas run on the wall clock, so lockstep must be false")

    @property
    def has_replicas(self) -> bool:
        return self.replicas > 1 or self.ray_address is not None

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "EngineOptions":
        settings = in_our_names(settings)
        known = [option.name for option in fields(cls)]
        for name in settings:
            if name not in known:
                raise ValueError(f"unknown engine setting {name!r}; there are {', '.join(known)}")
        return cls(**settings)

    def eviction_policy(self) -> EvictionPolicy:
        policy: EvictionPolicy = _resolve("eviction", self.eviction, self.eviction_params, EVICTION_POLICIES)
        return policy

    def scheduler_factory(self) -> Callable[..., Scheduler]:
        """Resolve the policies now, so that a wrong name is refused before any weights are read."""
        seeded: Callable[..., SchedulePolicy] = partial(RandomOrder, seed=self.seed)
        schedules = {**SCHEDULE_POLICIES, "random": seeded}
        schedule = _resolve("schedule", self.schedule, self.schedule_params, schedules)
        eviction = self.eviction_policy()
        make_index = (
            INDEXES[self.cache] if self.cache_depth is None else partial(ShallowTree, depth=self.cache_depth)
        )

        def make(kv_tokens: int, device: str = "cpu", clock: Clock | None = None) -> Scheduler:
            index, step_tokens = (
                make_index(SlotPool(kv_tokens), eviction),
                self.step_tokens or STEP_TOKENS[device],
            )
            if report := self.on_evict:
                index.before_evicting.append(
                    lambda leaf: report(leaf.prefix()[: leaf.depth - len(leaf.keys) + 1])
                )
            return Scheduler(
                index,
                schedule,
                step_tokens,
                clock or Clock(),
                self.starvation_steps,
                self.host_kv_tokens,
                self.chunked_prefill,
            )

        return make


def _resolve(
    setting: str, choice: Any, params: Mapping[str, Any] | None, built_in: Mapping[str, Callable[..., Any]]
) -> Any:
    """A policy from its name, its class, the dotted path of its class, or itself."""
    try:
        if is_named := isinstance(choice, str) and choice in built_in:
            found = built_in[choice]
        else:
            found = pkgutil.resolve_name(choice) if isinstance(choice, str) else choice
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{setting}={choice} is neither one of {', '.join(built_in)} "
            f"nor a class that can be built: {error}"
        ) from error
    is_class = is_named or isinstance(found, type)
    if params and not is_class:
        raise ValueError(f"{setting}_params go with a policy's name or class, and this one is built already")
    try:
        policy = found(**(params or {})) if is_class else found
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{setting}={choice} is no class that can be built "
            f"with {setting}_params={dict(params or {})}: {error}"
        ) from error
    if not all(hasattr(policy, method) for method in METHODS[setting]):
        raise ValueError(f"{setting}={choice} lacks methods of {setting.title()}Policy")
    return policy
