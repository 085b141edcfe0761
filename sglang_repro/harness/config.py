"""The types of a run's config. The values are in `configs/`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hydra.utils import instantiate
from omegaconf import MISSING

from sglang_repro.protocol import require_integer

MODES = ("throughput", "latency", "arrivals")
# An open loop needs a thread for each program in flight. Past this many, one waits, and its latency shows it.
MAX_OPEN_LOOP = 1024
SCALES = ("small", "paper")


@dataclass
class ModelConfig:
    path: str = MISSING
    split_images: bool = True
    random_weights: bool = False
    shape: dict[str, Any] | None = None


@dataclass
class DataConfig:
    dir: str | None = None


@dataclass
class FrontendConfig:
    parallel: bool = MISSING
    hint: bool = MISSING
    speculate: bool = MISSING


@dataclass
class RunConfig:
    # Each of these two has a `_target_`, whose own signature types the other keys.
    workload: Any = MISSING
    system: Any = MISSING
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    frontend: FrontendConfig = field(default_factory=FrontendConfig)
    mode: str = MISSING
    rate: float | None = None
    scale: str = MISSING
    repeats: int = MISSING
    concurrency: int = MISSING
    seed: int = MISSING
    device: str = MISSING
    out: str = MISSING

    def check(self) -> None:
        for name, value, known in (("mode", self.mode, MODES), ("scale", self.scale, SCALES)):
            if value not in known:
                raise ValueError(f"{name}={value} is not known; choose {', '.join(known)}")
        if (self.mode == "arrivals") != (self.rate is not None):
            raise ValueError("mode=arrivals and rate=PROGRAMS_PER_SECOND go together")
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise ValueError(f"rate must be above 0, not {self.rate}")
        if self.rate is not None and self.system.get("lockstep"):
            raise ValueError("mode=arrivals runs on the wall clock, so system.lockstep must be false")
        require_integer("repeats", self.repeats, 1)
        require_integer("concurrency", self.concurrency, 1)
        if self.workload.get("size") is not None:
            require_integer("workload.size", self.workload["size"], 1)

    @property
    def programs_in_flight(self) -> int:
        return {"latency": 1, "arrivals": MAX_OPEN_LOOP}.get(self.mode, self.concurrency)


def factory(config: Mapping[str, Any]) -> Callable[..., Any]:
    """The config's `_target_`, with its other keys as arguments."""
    build: Callable[..., Any] = instantiate(config, _partial_=True, _convert_="all")
    return build


def system_factory(system: Mapping[str, Any]) -> Callable[[], Any]:
    """Some keys are for the harness, or for other keys to quote."""
    return factory(
        {key: value for key, value in system.items() if key not in ("name", "label", "served_model")}
    )
