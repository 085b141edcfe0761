"""One measurement, from its config to its result files."""

import math
import time
from contextlib import closing
from dataclasses import asdict, astuple, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from rich.console import Console

from sglang_repro.harness.config import MAX_OPEN_LOOP, RunConfig, factory
from sglang_repro.harness.data import DataSource
from sglang_repro.harness.driver import Repeat, poisson_offsets, run_repeat
from sglang_repro.harness.environment import describe_environment, peak_memory_mb
from sglang_repro.harness.interrupts import interrupts_deferred
from sglang_repro.harness.metrics import measure
from sglang_repro.harness.profile import trace_events
from sglang_repro.harness.records import build_result, program_line, without_text
from sglang_repro.harness.summary import summary_table
from sglang_repro.harness.systems import Systems, require_able, warn
from sglang_repro.harness.workload import Workload
from sglang_repro.protocol import Backend, Ceilings
from sglang_repro.results.folder import ResultFolder
from sglang_repro.results.record import ProgramLine, RepeatRecord, Result, Setup

# No repeat starts that would pass the time cap. One that runs on to this many times the cap is cut off.
CUT_AT = 3


def run_experiment(config: RunConfig, out: Path) -> None:
    """Raises ValueError on bad input, and if any program failed, once the result is stored."""
    config.check()
    with ResultFolder(out) as folder, closing(Systems()) as systems:
        measurement = Measurement(config, *load_workload(config), folder)
        try:
            while not measurement.is_over:
                measurement.run_round(systems)
        finally:
            if result := measurement.result():
                if result["status"] != "failed":
                    Console().print(summary_table(result))
                print(f"Results: {folder.path}")
    if failure := measurement.failure():
        raise ValueError(failure)


def load_workload(config: RunConfig) -> tuple[Workload, DataSource]:
    data = DataSource(config.data.dir, config.data.sample)
    workload: Workload = factory(config.workload)(data)
    warn(data.warnings)
    return workload, data


def program_count(config: RunConfig, workload: Workload) -> int:
    return math.ceil(len(workload.tasks) * float(config.system.get("program_share", 1)))


class Measurement:
    """A system on a workload. Each round is one repeat, so that a sweep can alternate between systems."""

    def __init__(
        self, config: RunConfig, workload: Workload, data: DataSource, folder: ResultFolder, **labels: Any
    ) -> None:
        require_able(config.system, workload.needs)
        self._config, self._data, self._folder, self._labels = config, data, folder, labels
        self._workload = replace(workload, tasks=workload.tasks[: program_count(config, workload)])
        self._full_size = len(workload.tasks)
        self._setup: Setup
        self._repeats: list[RepeatRecord] = []
        self.programs: list[ProgramLine] = []
        self._events: list[dict[str, Any]] = []
        self._ceilings: Ceilings | None = None
        self._planned, self._spent_s = config.repeats, 0.0
        self.is_over = False

    def run_round(self, systems: Systems) -> float:
        """Returns the seconds that it took, without the first start of the system, which may build it."""
        config, tasks = self._config, self._workload.tasks
        in_flight = 1 if self._workload.is_serial else config.programs_in_flight
        offsets = [] if config.rate is None else poisson_offsets(len(tasks), config.rate, config.seed)
        if recorded := self._workload.offsets:
            offsets, in_flight = list(recorded[: len(tasks)]), MAX_OPEN_LOOP
        frontend = config.frontend
        if config.system.get("serial_branches"):
            frontend = replace(frontend, parallel=False)
        began_at = time.monotonic()  # Later starts count: two that cannot live at once restart each round.
        backend = systems.ready(config.system, self._workload.needs, in_flight)
        if not self._repeats:
            self._setup, began_at = self._describe(backend), time.monotonic()
        if found := systems.ceilings(config.system):  # The best of all rounds: a low one would flatter.
            self._ceilings = Ceilings(*map(max, astuple(found), astuple(self._ceilings or found)))
        label = (
            f"{self._workload.name} on {config.label}, repeat {len(self._repeats) + 1} of {config.repeats}"
        )
        patience_s = config.time_cap and CUT_AT * config.time_cap - self._spent_s
        started_at = time.monotonic()
        repeat = run_repeat(tasks, backend, in_flight, label, frontend, offsets, patience_s)
        self._spent_s += (took_s := time.monotonic() - started_at)
        if config.time_cap and self._spent_s + took_s > config.time_cap and not repeat.interrupted:
            self._planned = min(self._planned, len(self._repeats) + 1)
        self._store(repeat, backend)
        if repeat.timed_out:
            systems.stop(config.system)  # It may still be busy.
        elif repeat.interrupted:
            raise KeyboardInterrupt
        self.is_over = len(self._repeats) == self._planned or repeat.timed_out
        if any(outcome.error_kind == "backend" for outcome in repeat.outcomes):
            self._folder.write_log(backend.log())
            systems.stop(config.system)
            self.is_over = True  # A system that crashed or hung is not waited for again.
        return time.monotonic() - began_at

    def result(self) -> Result | None:
        return build_result(self._setup, self._repeats, self._planned) if self._repeats else None

    def failure(self) -> str | None:
        if errors := [line for line in self.programs if line["error"]]:
            first = f"the first was {errors[0]['id']}: {errors[0]['error']}"
            return f"{len(errors)} of {len(self.programs)} program runs failed; {first}"
        return None

    def _store(self, repeat: Repeat, backend: Backend) -> None:
        """After every repeat, so that even a killed run leaves its finished ones."""
        with interrupts_deferred():
            info, number = backend.info(), len(self._repeats)
            is_real = self._data.origin != "sample" and not info.model.get("random_weights")
            if lost := repeat.work.get("lost_replicas"):
                note = f"Replicas lost: {lost}. Calls made again elsewhere: {repeat.work['retried_calls']}."
                self._setup["warnings"].append(note)
                warn([note])
            if self._config.profile:
                self._events += trace_events(repeat, number)
                self._folder.write_profile(self._events)
            peak_mb = peak_memory_mb() if info.in_process else backend.peak_memory_mb()
            self.programs += [program_line(one, number, repeat.started_at) for one in repeat.outcomes]
            judge = self._workload.is_correct if is_real else None
            self._repeats.append(
                measure(repeat, judge, peak_mb, self._ceilings, info.details.get("kv_tokens"))
            )
            lines = list(map(without_text, self.programs)) if self._workload.is_private else self.programs
            self._folder.write(build_result(self._setup, self._repeats, self._planned), lines)

    def _describe(self, backend: Backend) -> Setup:
        config, workload, info = self._config, self._workload, backend.info()
        return {
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            **cast(Setup, self._labels),
            "warnings": [*self._data.warnings, *info.warnings],
            "workload": {
                "name": workload.name,
                "size": len(workload.tasks),
                "full_size": self._full_size,
                "data_source": self._data.origin,
                "stand_in": workload.stand_in,
                "is_sampled": workload.is_sampled,
                "is_nearly_greedy": workload.is_nearly_greedy,
                "fingerprint": workload.fingerprint(),
                "source": workload.source,
            },
            "system": {
                "name": config.system["name"],
                "label": config.label,
                "version": info.version,
                "dtype": info.dtype,
                "kernels": info.kernels,
                **info.details,
            },
            "model": info.model,
            "config": asdict(config),
            "environment": describe_environment(),
        }
