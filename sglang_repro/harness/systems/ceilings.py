"""The highest ceilings that a run's probes found. Lower ones, from a slow spell, would flatter a system."""

from collections.abc import Sequence
from dataclasses import astuple

from sglang_repro.protocol import Ceilings

LEAST_SHARE_OF_BEST = 0.8


def best_of(probes: Sequence[Ceilings]) -> Ceilings | None:
    return Ceilings(*map(max, zip(*map(astuple, probes), strict=True))) if probes else None


def variation_in(probes: Sequence[Ceilings]) -> list[str]:
    spans = [
        f"{min(found) / 1e9:,.0f} to {max(found) / 1e9:,.0f} {unit}"
        for unit, *found in zip(("GFLOP/s", "GB/s"), *map(astuple, probes), strict=True)
        if probes and min(found) < LEAST_SHARE_OF_BEST * max(found)
    ]
    note = f"The probe of the ceilings varies ({', '.join(spans)}); the roofline's share is of the best."
    return [note] * bool(spans)
