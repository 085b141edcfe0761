"""The best that a CPU has ever shown. A probe in a slow spell finds low ceilings, and those would flatter."""

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, astuple
from pathlib import Path

from sglang_repro.harness.environment import cpu_model
from sglang_repro.protocol import Ceilings, SystemInfo

LEAST_STEADY_SHARE = 0.8


class BestCeilings:
    def __init__(self) -> None:
        self.best: Ceilings | None = None
        self._probes: list[Ceilings] = []

    def add(self, probe: Ceilings, info: SystemInfo) -> None:
        self._probes.append(probe)
        self.best = _higher(probe, self.best or probe)
        details = info.details
        if details.get("device") != "cpu" or "threads" not in details or details.get("is_simulated"):
            return
        cores = re.sub(r"\W+", "-", f"{cpu_model()} {details.get('tp', 1)}x{details['threads']} threads")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = cache / "sglang-repro" / "ceilings"
        file = folder / f"{cores}-{info.dtype}-{details.get('quantization', 'none')}.json"
        for record in folder.glob(f"{cores}-*.json"):
            with suppress(OSError, ValueError, TypeError):  # A damaged file is replaced.
                known = Ceilings(**json.loads(record.read_bytes()))
                # Memory is as fast at any precision, but arithmetic is not.
                self.best = _higher(self.best, known if record == file else Ceilings(0, known.bytes_per_s))
        with suppress(OSError):  # A read-only home is no reason to fail a measurement.
            file.parent.mkdir(parents=True, exist_ok=True)
            (draft := file.with_suffix(f".{os.getpid()}")).write_text(json.dumps(asdict(self.best)))
            draft.replace(file)

    def warnings(self) -> list[str]:
        if self.best is None:
            return []
        lowest = map(min, zip(*map(astuple, self._probes), strict=True))
        spans = [
            f"{low / 1e9:,.0f} to {best / 1e9:,.0f} {unit}"
            for low, best, unit in zip(lowest, astuple(self.best), ("GFLOP/s", "GB/s"), strict=True)
            if low < LEAST_STEADY_SHARE * best
        ]
        note = f"The probe of the ceilings varies ({', '.join(spans)}); the roofline's share is of the best."
        return [note] * bool(spans)


def _higher(one: Ceilings, other: Ceilings) -> Ceilings:
    return Ceilings(*map(max, astuple(one), astuple(other)))
