"""The types of a run's config. The values are in `configs/`."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import MISSING, OmegaConf

from sglang_repro.harness.load.latency_target import Target
from sglang_repro.lang.settings import Frontend
from sglang_repro.protocol import require_integer
from sglang_repro.results.secrets import without_secrets

MODES = ("throughput", "latency", "arrivals", "search")
# An open loop needs a thread for each program in flight. Past this many, one waits, and its latency shows it.
MAX_OPEN_LOOP = 1024
LEAST_BURSTINESS = 0.01
SCALES = ("small", "paper")
# Keys of a system that are for the harness, or for other keys to quote.
_NOT_ARGUMENTS = ("name", "label", "build", "served_model", "program_share", "serial_branches")


def _fastest_dtype() -> str:
    import torch

    from sglang_repro.inputs.devices import cpu_has_bfloat16

    # Never float32 by name, which would keep llama.cpp from its faster float16.
    return "bfloat16" if cpu_has_bfloat16() and not torch.cuda.is_available() else "auto"


OmegaConf.register_new_resolver("fastest_dtype", _fastest_dtype, replace=True)


@dataclass
class ModelConfig:
    path: str = MISSING
    split_images: bool = True
    random_weights: bool = False
    shape: dict[str, Any] | None = field(default_factory=dict)  # Hydra cannot add a key to None.


@dataclass
class DataConfig:
    dir: str | None = None
    sample: bool = False


@dataclass
class SteadyConfig:
    """The least that a rate is kept up for, when it is held against a target."""

    seconds: float = 10
    programs: int = 100


@dataclass
class RunConfig:
    # Each of these two has a `_target_`, whose own signature types the other keys.
    workload: Any = MISSING
    system: Any = MISSING
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    frontend: Frontend = field(default_factory=Frontend)
    mode: str = MISSING
    rate: float | None = None
    scale: str = MISSING
    repeats: int = MISSING
    concurrency: int = MISSING
    seed: int = MISSING
    device: str = MISSING
    out: str = MISSING
    resume: bool = False
    target: Target = field(default_factory=Target)
    time_cap: float | None = None
    profile: bool = False
    sweeps: dict[str, Any] = field(default_factory=dict)
    """Of an experiment: under each name, lines of overrides."""
    lists: dict[str, Any] = field(default_factory=dict)
    preflight: bool = False
    quality: bool = True
    shuffle: bool = False
    burstiness: float = 1
    steady: SteadyConfig = field(default_factory=SteadyConfig)
    price_per_hour: float | None = None

    def __post_init__(self) -> None:
        if not any((self.model.shape or {}).values()):  # Stored as null, which a resumed sweep compares.
            if self.system != MISSING and self.system.get("shape", False) == self.model.shape:
                self.system = {**self.system, "shape": None}
            self.model.shape = None

    def check(self) -> None:
        for name, value, known in (("mode", self.mode, MODES), ("scale", self.scale, SCALES)):
            if value not in known:
                raise ValueError(f"{name}={value} is not known; choose {', '.join(known)}")
        if (self.mode == "arrivals") != (self.rate is not None):
            raise ValueError("mode=arrivals and rate=PROGRAMS_PER_SECOND go together")
        for name, amount in (
            ("rate", self.rate),
            ("time_cap", self.time_cap),
            ("burstiness", self.burstiness),
            ("steady.seconds", self.steady.seconds),
            ("price_per_hour", self.price_per_hour),
            *((f"target.{name}", getattr(self.target, name)) for name in ("seconds", "ttft", "tpot", "rate")),
        ):
            if amount is not None and not 0 < amount < math.inf:
                raise ValueError(f"{name} must be above 0, not {amount}")
        self._check_load()
        share = self.system.get("program_share", 1)
        if not isinstance(share, int | float) or not 0 < share <= 1:
            raise ValueError(f"system.program_share must be above 0 and at most 1, not {share}")
        require_integer("repeats", self.repeats, 1)
        require_integer("concurrency", self.concurrency, 1)
        if self.workload.get("size") is not None:
            require_integer("workload.size", self.workload["size"], 1)

    def _check_load(self) -> None:
        self.target.check()
        require_integer("steady.programs", self.steady.programs, 10)
        if self.mode == "search" and not self.target.is_set:
            raise ValueError(
                "mode=search needs a limit in seconds: target.ttft, target.tpot or target.seconds"
            )
        if (self.target.seconds or self.target.rate) and not self.seeks_steady_state:
            raise ValueError(
                "target.seconds and target.rate go with mode=search, or mode=arrivals and a limit"
            )
        if self.burstiness != 1 and not self.has_arrivals:
            raise ValueError("burstiness is for mode=arrivals and mode=search")
        if self.burstiness < LEAST_BURSTINESS:
            raise ValueError(f"burstiness must be at least {LEAST_BURSTINESS}, not {self.burstiness}")
        if self.workload.get("timed") is True and self.mode != "throughput":
            raise ValueError(f"workload.timed=true has its own times, and does not go with mode={self.mode}")
        if self.has_arrivals and self.system.get("lockstep") and not self.is_simulated:
            raise ValueError(f"mode={self.mode} runs on the wall clock, so system.lockstep must be false")

    @property
    def is_simulated(self) -> bool:
        return bool(self.system["name"] == "simulated")

    @property
    def is_foreign(self) -> bool:
        return not self.system["_target_"].startswith("sglang_repro.runtime.")

    @property
    def has_arrivals(self) -> bool:
        return self.mode in ("arrivals", "search")

    @property
    def seeks_steady_state(self) -> bool:
        return self.has_arrivals and self.target.is_set

    @property
    def label(self) -> str:
        return without_secrets(str(self.system.get("label") or self.system["name"]))

    @property
    def programs_in_flight(self) -> int:
        return MAX_OPEN_LOOP if self.has_arrivals else 1 if self.mode == "latency" else self.concurrency


def factory(config: Mapping[str, Any]) -> partial[Any]:
    """The config's `_target_`, with its other keys as arguments."""
    try:
        build: partial[Any] = instantiate(config, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ValueError(str(error.__cause__ or error)) from error
    try:
        inspect.signature(build.func).bind_partial(**build.keywords)
    except TypeError as error:
        raise ValueError(f"{config['_target_']} {error}") from None
    return build


def system_arguments(system: Mapping[str, Any]) -> dict[str, Any]:
    quoted = ("kv_tokens",) if "model" in system else ()  # A baseline has it under `model`.
    return {key: value for key, value in system.items() if key not in (*_NOT_ARGUMENTS, *quoted)}


def system_factory(system: Mapping[str, Any]) -> partial[Any]:
    return factory(system_arguments(system))
