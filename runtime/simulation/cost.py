"""What a forward pass would take on some hardware: its roofline, at a share of the ceilings."""

from collections.abc import Sequence
from dataclasses import dataclass

from sglang_repro.protocol import Ceilings
from sglang_repro.runtime.profiling.roofline import Demand
from sglang_repro.runtime.scheduling.schedule_batch import Chunk


@dataclass(frozen=True)
class Hardware:
    ceilings: Ceilings | None
    """None is this machine's, measured at start-up."""
    dtype: str
    memory_bytes: int | None
    compute_share: float
    bandwidth_share: float
    step_s: float
    sequence_s: float


# The CPU's shares are fitted to +experiment=shapes. The GPUs' ceilings are nominal, and their shares are
# assumptions that nothing has checked.
HARDWARE = {
    "this_machine": Hardware(None, "float32", None, 0.85, 0.73, 1e-3, 1e-4),
    "a10g": Hardware(Ceilings(70e12, 600e9), "float16", 24 * 10**9, 0.6, 0.7, 1e-3, 1e-5),
    "a100": Hardware(Ceilings(312e12, 2039e9), "float16", 80 * 10**9, 0.6, 0.7, 1e-3, 1e-5),
}


@dataclass(frozen=True)
class Cost:
    hardware: Hardware
    ceilings: Ceilings
    demand: Demand

    def seconds(self, chunks: Sequence[Chunk]) -> float:
        hardware, (operations, size) = self.hardware, self.demand(chunks)
        work = self.ceilings.least_seconds(
            int(operations / hardware.compute_share), int(size / hardware.bandwidth_share)
        )
        return hardware.step_s + hardware.sequence_s * len(chunks) + work
