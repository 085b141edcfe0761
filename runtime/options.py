"""The engine's settings. Their types drive their checks, and their docstrings are the manual's table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from sglang_repro.inputs.devices import DTYPES, QUANTIZATIONS
from sglang_repro.inputs.engine_rules import ENGINES, engine_rules
from sglang_repro.inputs.layer_cache import DENSE, PoolLayout
from sglang_repro.protocol import (
    REASONING_PARSERS,
    Clock,
    Unsupported,
    require_choice,
    require_flag,
    require_integer,
)
from sglang_repro.runtime.aliases import in_our_names
from sglang_repro.runtime.cache.ablations import BlockTable, NoCache, RunningTree, ShallowTree
from sglang_repro.runtime.cache.index import PrefixIndex
from sglang_repro.runtime.cache.layered_pool import CheckpointPool, WindowPool
from sglang_repro.runtime.cache.pool import SlotPool
from sglang_repro.runtime.cache.radix import RadixTree
from sglang_repro.runtime.policies.base import EvictionPolicy, SchedulePolicy
from sglang_repro.runtime.policies.checkpoints.basic import CheckpointPolicy, EveryFewTokens
from sglang_repro.runtime.policies.eviction.basic import LeastRecentlyUsed
from sglang_repro.runtime.policies.hooks import PolicyHooks
from sglang_repro.runtime.policies.registry import build_policy
from sglang_repro.runtime.policies.routing.base import RouterPolicy
from sglang_repro.runtime.scheduling.host_tier import HostTier
from sglang_repro.runtime.scheduling.resumption import Resumption
from sglang_repro.runtime.scheduling.rules import ADMISSIONS, CachePrompts, StepRules
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.waiting import STARVATION_STEPS

INDEXES: Mapping[str, type[PrefixIndex]] = {
    "radix": RadixTree,
    "table": BlockTable,
    "running": RunningTree,
    "none": NoCache,
}
# A GPU needs a longer step to hide the launches of its kernels.
STEP_TOKENS = {"cpu": 512, "cuda": 4096}


def _require_share(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and 0 < value <= 1):
        raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}")


def _require_rate(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"{name} must be a number above 0, not {value!r}")


# A type's annotation is a check, or else the names that it may have.
Positive = Annotated[int, partial(require_integer, minimum=1)]
NonNegative = Annotated[int, partial(require_integer, minimum=0)]
Share = Annotated[float, _require_share]


@dataclass(frozen=True)
class EngineOptions:
    engine: Annotated[str, ENGINES] = "sglang"
    """Whose [rules](#other-engines-rules) the scheduler follows"""
    cache: Annotated[str, tuple(INDEXES)] = "radix"
    """`radix` shares any prefix, `table` blocks of 32 tokens, `running` what is in use, `none` nothing"""
    cache_depth: Positive | None = None
    """The tree shares only this many leading tokens"""
    page_size: Positive | None = None
    """A hit is a multiple of this many tokens; otherwise 1, or 32 in a table"""
    cache_prompts: CachePrompts = "planned"
    """Others can hit a prompt once its step is `planned` or `computed`, or once it has `finished`"""
    checkpoints: str | int | type | CheckpointPolicy = "auto"
    """Where to [keep state](#windows-and-recurrent-state): `auto`, every so many tokens, or a class"""
    schedule: str | type | SchedulePolicy = "lpm"
    """The [policy](policies.md) that picks the next request"""
    schedule_params: Mapping[str, Any] | None = None
    """That policy's arguments"""
    eviction: str | type | EvictionPolicy = "lru"
    """The [policy](policies.md) that picks what to evict"""
    eviction_params: Mapping[str, Any] | None = None
    """That policy's arguments"""
    starvation_steps: NonNegative | None = STARVATION_STEPS
    """How long newcomers may overtake the oldest request"""
    kv_tokens: Positive | None = None
    """The KV pool's size. On a CPU it is otherwise 1 GiB, or the model's context if that is more"""
    host_kv_tokens: NonNegative = 0
    """The size of a [second cache](policies.md#the-host-tier) in host memory"""
    mem_fraction_static: Share | None = None
    """The share of free memory that weights and pool may take"""
    step_tokens: Positive | None = None
    """The most tokens in a forward pass; otherwise 512, or 4,096 on a GPU"""
    chunked_prefill: bool = True
    """Split a long prompt over several passes"""
    prefill_first: bool = False
    """A pass that has prompts to compute decodes nothing"""
    decode_steps: Positive = 1
    """If nobody can be admitted, this many passes run before the next try"""
    refresh_waiting: bool = False
    """Each try at admission counts as a use of the waiting requests' cached prefixes"""
    overtake_prefill: bool = True
    """A short request is let in beside a long prompt that came before it"""
    max_running: Positive | None = None
    """The most sequences that run at once"""
    admission: Annotated[str, tuple(ADMISSIONS)] = "headroom"
    """The [room](#other-engines-rules) a request needs: `headroom`, `prompt`, `estimate` or `first_fit`"""
    tree_attention: bool = True
    """Requests with a shared prefix read its KV together"""
    jump_forward: bool = True
    """Append [forced text](constraints.md#jumping-over-forced-text) in one pass"""
    jump_tokens: Literal["append", "retokenize"] = "append"
    """`retokenize` tokenises the whole output again at a jump"""
    fsm_cache: bool = True
    """Keep compiled constraints"""
    draft: Literal["none", "lookup"] = "none"
    """`lookup` [guesses tokens](#drafting)"""
    device: Annotated[str, ("auto", "cpu", "cuda")] = "auto"
    """`cpu` or `cuda`; `auto` prefers a [GPU](gpu.md)"""
    kernels: Literal["auto", "reference", "cpu", "triton", "flashinfer"] = "auto"
    """`cpu` (SIMD), `reference` (PyTorch), `triton` or `flashinfer`"""
    model_impl: Literal["auto", "native", "transformers"] = "auto"
    """Whose [code](models.md) runs the model; `auto` prefers ours"""
    dtype: Annotated[str, DTYPES] = "auto"
    """The [precision](#precision): `float32`, `bfloat16` or `float16`"""
    quantization: Annotated[str, QUANTIZATIONS] = "none"
    """`int8` or `int4` quantises the weights as they load"""
    cuda_graphs: bool = True
    """On a GPU, replay decoding steps as graphs"""
    overlap: bool = True
    """On a GPU, plan the next step during this one"""
    tp: Positive = 1
    """[Tensor-parallel](parallel.md) ranks"""
    replicas: Positive = 1
    """[Data-parallel](parallel.md#replicas) engines"""
    router: str | type | RouterPolicy = "prefix"
    """The [policy](parallel.md#routers) that picks a replica for each call"""
    router_params: Mapping[str, Any] | None = None
    """That policy's arguments"""
    prefill_replicas: NonNegative = 0
    """In the simulator, how many of the replicas [only prefill](parallel.md#disaggregated-prefill)"""
    kv_link: Annotated[float, _require_rate] | None = None
    """The bytes a second at which KV then reaches a replica that decodes"""
    ray_address: str | None = None
    """A Ray cluster for the replicas"""
    lora_paths: Mapping[str, str] | None = None
    """[Adapters](requests.md#lora-adapters), by name"""
    reasoning_parser: Annotated[str, tuple(REASONING_PARSERS)] | None = None
    """Separates [thinking](requests.md#reasoning) from the answer"""
    split_images: bool = True
    """SmolVLM cuts an [image](vision.md) into tiles"""
    random_weights: bool = False
    """Load no weights, for [timing alone](#presets)"""
    shape: Mapping[str, Any] | None = None
    """Overrides the model's `config.json`"""
    lockstep: bool = False
    """Step only once every program waits, so that work counts repeat"""
    seed: int = 0
    """Seeds `schedule=random`"""
    sampling_seed: int | None = None
    """Seeds the requests that have no `seed`"""

    # No setting, but a router's: it gets the keys of each evicted leaf's prefix, up to the leaf's first.
    on_evict: Callable[[list[int]], None] | None = None

    def __post_init__(self) -> None:
        for option in fields(self):
            _require_type(option.name, getattr(self, option.name), option.type)
        if self.cache_depth is not None and self.cache != "radix":
            raise ValueError("cache_depth goes with cache=radix")
        if self.host_kv_tokens and self.cache in ("none", "running"):
            raise ValueError(f"host_kv_tokens needs a cache, and cache={self.cache} has none")
        if self.lockstep and self.has_replicas:
            raise ValueError("replicas run on the wall clock, so lockstep must be false")
        if (self.router, self.router_params or None) != (EngineOptions.router, None):
            # The router is made once the replicas have their weights, which is late to refuse it.
            build_policy("router", self.router, self.router_params, self.seed)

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
        return cls(**engine_rules(settings.get("engine", cls.engine)) | settings)

    def scheduler_factory(self) -> Callable[..., Scheduler]:
        """Build the policies now, so that a wrong name is refused before any weights are read."""
        schedule = build_policy("schedule", self.schedule, self.schedule_params, self.seed)
        eviction = build_policy("eviction", self.eviction, self.eviction_params, self.seed)
        if isinstance(self.checkpoints, int):
            require_integer("checkpoints", self.checkpoints, minimum=1)
            checkpoints = EveryFewTokens(self.checkpoints)
        else:
            checkpoints = build_policy("checkpoints", self.checkpoints, None, self.seed)
        make_index = (
            INDEXES[self.cache] if self.cache_depth is None else partial(ShallowTree, depth=self.cache_depth)
        )

        def make(
            kv_tokens: int, device: str = "cpu", clock: Clock | None = None, layout: PoolLayout = DENSE
        ) -> Scheduler:
            self.require_support(layout)
            index = make_index(_make_pool(kv_tokens, layout), eviction, self.page_size)
            policies = PolicyHooks(schedule, eviction)
            states = layout.state_slots(kv_tokens, self.max_running)
            if report := self.on_evict:
                index.before_evicting.append(
                    lambda leaf: report(leaf.prefix()[: leaf.depth - len(leaf.keys) + 1])
                )
            host_index = RadixTree(SlotPool(self.host_kv_tokens), LeastRecentlyUsed())
            scheduler = Scheduler(
                index,
                HostTier(host_index) if self.host_kv_tokens else None,
                policies,
                clock or Clock(),
                self._step_rules(device),
                partial(Resumption, index, layout, checkpoints, states) if layout.has_checkpoints else None,
            )
            policies.attach(scheduler)
            return scheduler

        return make

    def require_support(self, layout: PoolLayout) -> None:
        """A recurrent state cannot take a wrong guess back, and the host tier has no room for one."""
        for name, is_set in ("draft", self.draft != "none"), ("host_kv_tokens", self.host_kv_tokens):
            if layout.state_bytes and is_set:
                raise Unsupported(f"{name} does not work with a model that has recurrent layers")

    def _step_rules(self, device: str) -> StepRules:
        same = {rule.name: getattr(self, rule.name) for rule in fields(StepRules)}
        same.update(step_tokens=self.step_tokens or STEP_TOKENS[device], admission=ADMISSIONS[self.admission])
        return StepRules(**same)


def _make_pool(kv_tokens: int, layout: PoolLayout) -> SlotPool:
    if layout.window:
        return WindowPool(kv_tokens, layout.token_slots, layout.window)
    return CheckpointPool(kv_tokens) if layout.state_bytes else SlotPool(kv_tokens)


def _require_type(name: str, value: object, kind: Any) -> None:
    """Policies and plain strings are checked where they are used."""
    origin, arguments = get_origin(kind), get_args(kind)
    if NoneType in arguments:
        if value is not None:
            _require_type(name, value, arguments[0])
    elif origin is Annotated and callable(arguments[1]):
        arguments[1](name, value)
    elif origin in (Annotated, Literal):
        known = arguments if origin is Literal else arguments[1]
        require_choice(name, value, known)
    elif origin is Mapping and not isinstance(value, Mapping):
        raise ValueError(f"{name} must map names to values, and is {value!r}")
    elif kind is bool:
        require_flag(name, value)
    elif kind is int:
        require_integer(name, value)
