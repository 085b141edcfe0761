"""The highest ceilings that a run's probes found. Lower ones, from a slow spell, would flatter a system."""

from dataclasses import astuple

from sglang_repro.protocol import Ceilings

LEAST_SHARE_OF_BEST = 0.8


class BestCeilings:
    def __init__(self) -> None:
        self.best: Ceilings | None = None
        self._probes: list[Ceilings] = []

    def add(self, probe: Ceilings) -> None:
        self._probes.append(probe)
        self.best = Ceilings(*map(max, astuple(probe), astuple(self.best or probe)))

    def warnings(self) -> list[str]:
        if self.best is None:
            return []
        lowest = map(min, zip(*map(astuple, self._probes), strict=True))
        spans = [
            f"{low / 1e9:,.0f} to {best / 1e9:,.0f} {unit}"
            for low, best, unit in zip(lowest, astuple(self.best), ("GFLOP/s", "GB/s"), strict=True)
            if low < LEAST_SHARE_OF_BEST * best
        ]
        note = f"The probe of the ceilings varies ({', '.join(spans)}); the roofline's share is of the best."
        return [note] * bool(spans)
