"""The settings of a run. The manual's tables are made from the docstrings of these fields."""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urljoin

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import MISSING, OmegaConf

from sglang_repro.inputs.engine_rules import engine_rules
from sglang_repro.lang.settings import Frontend
from sglang_repro.protocol import System, require_choice, require_integer
from sglang_repro.results.secrets import without_secrets

MODES = ("throughput", "latency", "arrivals", "search")
# An open loop needs a thread for each program in flight. Past this many, one waits, and its latency shows it.
MAX_OPEN_LOOP = 1024
LEAST_BURSTINESS = 0.01
SCALES = ("small", "paper")
# Keys of a system that are for the harness, or for other keys to quote.
_NOT_ARGUMENTS = ("name", "label", "build", "served_model", "program_share", "serial_branches", "metrics_url")


def _fastest_dtype() -> str:
    import torch

    from sglang_repro.inputs.devices import cpu_has_bfloat16

    # Never float32 by name, which would keep llama.cpp from its faster float16.
    return "bfloat16" if cpu_has_bfloat16() and not torch.cuda.is_available() else "auto"


OmegaConf.register_new_resolver("fastest_dtype", _fastest_dtype, replace=True)
OmegaConf.register_new_resolver(
    "rule", lambda engine, name, ours: engine_rules(engine).get(name, ours), replace=True
)


@dataclass
class ModelConfig:
    path: str = MISSING
    split_images: bool = True
    random_weights: bool = False
    shape: dict[str, Any] | None = field(default_factory=dict)  # Hydra cannot add a key to None.


@dataclass
class DataConfig:
    dir: str | None = None
    """A [folder of data](workloads.md#data), in place of the Hub"""
    sample: bool = False
    """Use synthetic data, which needs no download"""


@dataclass
class Target:
    ttft: float | None = None
    """Seconds that a request may take to its first token"""
    tpot: float | None = None
    """Seconds that it may take for each later token"""
    share: float = 0.9
    """The share of requests that must meet both limits"""
    seconds: float | None = None
    """A limit on `target.metric`"""
    metric: str = "latency_s.p95"
    """`latency_s` (of a program), `ttft_s` or `tpot_s`, then `.mean`, `.p50`, `.p95` or `.p99`"""
    rate: float | None = None
    """The rate that you need. It gives the number of replicas, if each does what one did alone"""

    def check(self) -> None:
        if not re.fullmatch(r"(latency|ttft|tpot)_s\.(mean|p50|p95|p99)", self.metric):
            raise ValueError(
                "target.metric is latency_s, ttft_s or tpot_s, and then .mean, .p50, .p95 or .p99"
            )
        if not 0 < self.share <= 1:
            raise ValueError(f"target.share must be above 0 and at most 1, not {self.share}")

    @property
    def limits_requests(self) -> bool:
        return bool(self.ttft or self.tpot)

    @property
    def is_set(self) -> bool:
        return self.limits_requests or bool(self.seconds)


@dataclass
class RunLength:
    programs: int = 100
    """The fewest programs in a short run"""
    seconds: float = 10
    """Its least duration. At high rates, 20 times the programs will do instead"""


@dataclass
class RunConfig:
    # The workload and the system each have a `_target_`, whose own signature types the other keys.
    workload: Any = MISSING
    """A [workload](workloads.md), or [your own](traffic.md). `workload.size` is its number of programs"""
    system: Any = MISSING
    """[This engine](engine.md) or a [baseline](baselines.md). `system.label` renames it in results"""
    model: ModelConfig = field(default_factory=ModelConfig)
    """A [preset](engine.md#presets). `model.path` takes any Hub name or folder"""
    device: str = MISSING
    """`cpu` or `cuda`, where the model runs"""
    data: DataConfig = field(default_factory=DataConfig)
    scale: str = "small"
    """`paper` has the paper's sizes"""
    frontend: Frontend = field(default_factory=Frontend)
    """`frontend.parallel`, `.hint` and `.speculate` switch the [interpreter's ideas](language.md#forks)"""
    mode: str = "throughput"
    """How [load](#choosing-the-load) is offered"""
    concurrency: int = 64
    """Programs at once, in throughput mode"""
    rate: float | None = None
    """Programs a second, in arrivals mode"""
    burstiness: float = 1
    """The shape of the gamma distribution of gaps between arrivals. 1 is Poisson, and less is burstier"""
    passes: int = 1
    """Play the programs this often in a repeat, for more load. No pass hits on another's prompts"""
    batches: bool = False
    """Run each set of programs, such as an MMLU subject, as `run_batch` does: its prefix first"""
    shuffle: bool = False
    """Run the programs in a random order"""
    seed: int = MISSING
    """For what is drawn at random, such as arrival times"""
    repeats: int = 3
    """How often the programs run"""
    time_cap: float | None = None
    """Seconds for the warm-up, and again for the repeats. None starts that would pass it, and at three
    times the cap one is cut short"""
    quality: bool = True
    """Measure [what a lower precision costs](results.md#quality)"""
    profile: bool = False
    """Record a [timeline](results.md#the-timeline) of every call and step"""
    price_per_hour: float | None = None
    """The system's price, which gives the cost of a million tokens"""
    out: str = MISSING
    """A new or empty folder for the results"""
    resume: bool = False
    """Go on with the sweep in `out`. It is refused if a setting, the data, the model or your code changed"""
    target: Target = field(default_factory=Target)
    steady: RunLength = field(default_factory=RunLength)
    # Only an experiment's file sets these. `sweeps` has lines of overrides under each name.
    sweeps: dict[str, Any] = field(default_factory=dict)
    lists: dict[str, Any] = field(default_factory=dict)
    preflight: bool = False
    # For an experiment that is no sweep: a `_target_`, which also gets `out` and `data_dir`.
    study: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not any((self.model.shape or {}).values()):  # Stored as null, which a resumed sweep compares.
            if self.system != MISSING and self.system.get("shape", False) == self.model.shape:
                self.system = {**self.system, "shape": None}
            self.model.shape = None

    def check(self) -> None:
        require_choice("mode", self.mode, MODES)
        require_choice("scale", self.scale, SCALES)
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
        require_integer("passes", self.passes, 1)
        require_integer("concurrency", self.concurrency, 1)
        if self.batches and (self.has_arrivals or self.shuffle or self.passes > 1):
            raise ValueError("batches does not go with arrivals, shuffle or passes")
        if self.workload.get("size") is not None:
            require_integer("workload.size", self.workload["size"], 1)

    def _check_load(self) -> None:
        self.target.check()
        require_integer("steady.programs", self.steady.programs, 10)
        if self.mode == "search" and not self.target.is_set:
            raise ValueError(
                "mode=search needs a limit in seconds: target.ttft, target.tpot or target.seconds"
            )
        if (self.target.seconds or self.target.rate) and not self.measures_capacity:
            raise ValueError(
                "target.seconds and target.rate go with mode=search, or mode=arrivals and a limit"
            )
        if self.burstiness != 1 and not self.has_arrivals:
            raise ValueError("burstiness is for mode=arrivals and mode=search")
        if self.burstiness < LEAST_BURSTINESS:
            raise ValueError(f"burstiness must be at least {LEAST_BURSTINESS}, not {self.burstiness}")
        if self.workload.get("timed") is True and self.mode != "throughput":
            raise ValueError(f"workload.timed=true has its own times, and does not go with mode={self.mode}")
        if self.passes != 1 and (self.workload.get("timed") or self.measures_capacity):
            raise ValueError(
                "passes goes neither with a log's own times nor with a target, which sets its own"
            )
        if self.has_arrivals and self.system.get("lockstep") and not self.is_simulated:
            raise ValueError(f"mode={self.mode} runs on the wall clock, so system.lockstep must be false")

    @property
    def is_simulated(self) -> bool:
        return bool(class_attribute(self.system, "is_simulated"))

    @property
    def has_arrivals(self) -> bool:
        return self.mode in ("arrivals", "search")

    @property
    def measures_capacity(self) -> bool:
        return self.has_arrivals and self.target.is_set

    @property
    def label(self) -> str:
        return without_secrets(str(self.system.get("label") or self.system["name"]))

    @property
    def workload_module(self) -> str:
        """Names a workload whose data could not be loaded."""
        return str(self.workload["_target_"]).split(".")[-2]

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


def class_attribute(system: Mapping[str, Any], name: str) -> Any:
    """Reads an attribute of the system's class, without starting the system, which may take a minute."""
    default = getattr(System, name)
    try:
        return getattr(factory({"_target_": system["_target_"]}).func, name, default)
    except ValueError:  # Starting it will say why, and fail that cell alone.
        return default


def at_server(system: Mapping[str, Any], key: str) -> Any:
    """A URL among a system's settings. A bare path is on the server of `base_url`."""
    url = system.get(key)
    return urljoin(str(system.get("base_url")), url) if str(url).startswith("/") else url


def system_arguments(system: Mapping[str, Any]) -> dict[str, Any]:
    quoted = ("kv_tokens",) if "model" in system else ()  # A baseline has it under `model`.
    arguments = {key: value for key, value in system.items() if key not in (*_NOT_ARGUMENTS, *quoted)}
    return arguments | {"flush_url": at_server(system, "flush_url")} if "flush_url" in system else arguments


def system_factory(system: Mapping[str, Any]) -> partial[Any]:
    return factory(system_arguments(system))
