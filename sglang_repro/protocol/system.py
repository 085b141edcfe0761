"""What the harness measures: a back end that can also be described, emptied, stopped and asked for counts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

from sglang_repro.protocol.backend import Backend


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of an engine's time, and for a forward pass the least work that would do it."""

    name: Literal["plan", "model", "absorb"]
    started_at: float
    finished_at: float
    tokens: int = 0
    sequences: int = 0
    operations: int = 0
    bytes: int = 0
    replica: int = 0
    counters: Mapping[str, int] | None = None
    """For a timeline: the queue and the pool during a forward pass, and the tokens that it moved."""


@dataclass(frozen=True)
class Ceilings:
    operations_per_s: float
    bytes_per_s: float

    def times(self, devices: int) -> Ceilings:
        return Ceilings(self.operations_per_s * devices, self.bytes_per_s * devices)

    def least_seconds(self, operations: int, size: int) -> float:
        return max(operations / self.operations_per_s, size / self.bytes_per_s)


@dataclass(frozen=True)
class SystemInfo:
    version: str | None
    dtype: str | None
    kernels: str | None
    model: dict[str, Any]
    details: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    in_process: bool = True
    """Whether the harness's own memory is the system's."""


class System(Backend, Protocol):
    """The first three methods are required. The rest are capabilities, whose defaults say "none"."""

    lacks: ClassVar[Mapping[str, str]] = {}
    """What it cannot do, with the reason. The keys are those of a workload's `needs`."""
    is_own_engine: ClassVar[bool] = False
    """It is this project's engine, real or simulated, started in the harness's process."""
    is_simulated: ClassVar[bool] = False
    """Its times come from a cost model, and pass on a virtual clock."""

    def info(self) -> SystemInfo: ...

    def flush_cache(self) -> None: ...

    def shutdown(self) -> None: ...

    def stats(self) -> Mapping[str, int]:
        """Gauges, and counts since the start. A system leaves out what it does not know."""
        return {}

    def count_retries(self) -> int | None:
        """How often it has sent a call again. Unlike `stats`, this is asked after an interrupt too."""
        return None

    def timings(self) -> Mapping[str, float]:
        """Seconds spent in its parts since the start, where it knows them."""
        return {}

    def record_steps(self) -> Callable[[], list[Span]]:
        """Record its steps, until the returned function is called for them."""
        return list

    def record_timeline(self) -> Callable[[], list[Span]]:
        """As `record_steps`, with what is too costly to record always: counters, and replicas' steps."""
        return self.record_steps()

    def ceilings(self) -> Ceilings | None:
        """How fast its hardware can compute and read, for the roofline."""
        return None

    def set_paused(self, paused: bool) -> None:
        """Some poll while they are idle, which would take time from the system that is being measured."""
        return

    def log(self) -> str:
        """Its own output, which is stored if it fails."""
        return ""

    def peak_memory_mb(self) -> float | None:
        """Asked only of a system outside the harness's process."""
        return None
