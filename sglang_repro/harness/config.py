"""The types of a run's config. The values are in `configs/`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hydra.utils import instantiate
from omegaconf import MISSING

from sglang_repro.protocol import require_integer

MODES = ("throughput", "latency")
SCALES = ("small", "paper")


@dataclass
class ModelConfig:
    path: str = MISSING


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
    scale: str = MISSING
    repeats: int = MISSING
    concurrency: int = MISSING
    seed: int = MISSING
    device: str = MISSING
    out: str = MISSING

    def check(self) -> None:
        for name, value, known in (("mode", self.mode, MODES), ("scale", self.scale, SCALES)):
            if value not in known:
                raise ValueError(f"{name}={value} is not known; choose {' or '.join(known)}")
        require_integer("repeats", self.repeats, 1)
        require_integer("concurrency", self.concurrency, 1)
        if self.workload.get("size") is not None:
            require_integer("workload.size", self.workload["size"], 1)

    @property
    def programs_in_flight(self) -> int:
        return 1 if self.mode == "latency" else self.concurrency


def factory(config: Mapping[str, Any]) -> Callable[..., Any]:
    """The config's `_target_`, with its other keys as arguments."""
    build: Callable[..., Any] = instantiate(config, _partial_=True, _convert_="all")
    return build


def system_factory(system: Mapping[str, Any]) -> Callable[[], Any]:
    """Some keys are for the harness, or for other keys to quote."""
    return factory(
        {key: value for key, value in system.items() if key not in ("name", "label", "served_model")}
    )
