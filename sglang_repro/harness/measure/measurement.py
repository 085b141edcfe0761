"""One measurement, from its config to its result files."""

import math
import random
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from rich.console import Console

from sglang_repro.harness.config import MAX_OPEN_LOOP, RunConfig, at_server, factory
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Workload
from sglang_repro.harness.load.arrivals import arrival_offsets
from sglang_repro.harness.load.driver import Repeat, run_repeat
from sglang_repro.harness.load.fixed_rate import FixedRateLoad
from sglang_repro.harness.load.rate_search import RateSearch, capacity_of, is_bad_input
from sglang_repro.harness.load.reply_checks import RunWarning
from sglang_repro.harness.measure.breakdowns import add_groups
from sglang_repro.harness.measure.cache_misses import causes_of_misses
from sglang_repro.harness.measure.call_lines import call_lines
from sglang_repro.harness.measure.input_hashes import local_inputs, own_modules
from sglang_repro.harness.measure.interrupts import interrupts_deferred
from sglang_repro.harness.measure.metrics import add_costs, measure, roofline
from sglang_repro.harness.measure.records import build_result, program_line, without_text
from sglang_repro.harness.measure.server_metrics import watch_server
from sglang_repro.harness.measure.summary import summary_table
from sglang_repro.harness.measure.trace_events import Event, Timeline
from sglang_repro.harness.measure.warnings import warnings_of
from sglang_repro.harness.systems.ceilings import best_of, variation_in
from sglang_repro.harness.systems.environment import allow_connections, describe_environment, peak_memory_mb
from sglang_repro.harness.systems.running import Systems, require_able, warn
from sglang_repro.protocol import Ceilings, Span, System, Unsupported
from sglang_repro.results.cells import NOTHING_ENDED
from sglang_repro.results.folder import ResultFolder
from sglang_repro.results.record import CallLine, ProgramLine, RepeatRecord, Result, Setup, Step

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
    tasks = [task.in_pass(number) for number in range(config.passes) for task in workload.tasks]
    if config.shuffle:
        tasks = random.Random(config.seed).sample(tasks, len(tasks))
    return replace(workload, tasks=tasks), data


def program_count(config: RunConfig, workload: Workload) -> int:
    return math.ceil(len(workload.tasks) * float(config.system.get("program_share", 1)))


class Measurement:
    """A system on a workload. Each round is one repeat, so that a sweep can alternate between systems."""

    def __init__(
        self, config: RunConfig, workload: Workload, data: DataSource, folder: ResultFolder, **labels: Any
    ) -> None:
        require_able(config.system, workload.needs)
        if workload.is_serial and config.measures_capacity:
            raise Unsupported(
                f"workload={workload.name} runs one program at a time, so no rate can be offered"
            )
        self._config, self._data, self._folder, self._labels = config, data, folder, labels
        self._workload = replace(workload, tasks=workload.tasks[: program_count(config, workload)])
        self._full_size = len(workload.tasks)
        self._setup: Setup
        self._repeats: list[RepeatRecord] = []
        self.programs: list[ProgramLine] = []
        self._events: list[Event] = []
        self._calls: list[CallLine] = []
        self._probes: list[Ceilings] = []
        self._spans: list[Sequence[Span]] = []
        self._warnings: dict[object, RunWarning] = {}
        self._planned, self._spent_s = config.repeats, 0.0
        self._search = RateSearch()
        self.is_over = False

    def run_round(self, systems: Systems) -> float:
        """Returns the seconds that it took, without the first start of the system, which may build it."""
        config, tasks = self._config, self._workload.tasks
        in_flight = 1 if self._workload.is_serial else config.programs_in_flight
        if self._workload.offsets:
            in_flight = MAX_OPEN_LOOP
        began_at = time.monotonic()  # Later starts count: two that cannot live at once restart each round.
        backend, is_warm = systems.ready(config.system, self._workload.needs, in_flight, config.time_cap)
        if not self._repeats:
            self._setup = self._describe(backend)
            if config.quality and is_warm:
                self._add_quality(systems)
            began_at = time.monotonic()
        if "client" in backend.timings():
            allow_connections(
                0 if config.has_arrivals or self._workload.offsets else min(in_flight, len(tasks))
            )
        if not is_warm:
            text = "time_cap cut the warm-up short, so this may include the system's start."
            self._warn([("warm-up", RunWarning("time cap", text))])
        if found := systems.ceilings(config.system):
            self._probes.append(found)
        timeout_s = config.time_cap and CUT_AT * config.time_cap - self._spent_s
        started_at = time.monotonic()
        with watch_server(backend, at_server(config.system, "metrics_url")) as samples:
            repeat, steps = self._play(backend, in_flight, timeout_s)
        self._spent_s += (took_s := time.monotonic() - started_at)
        if config.time_cap and self._spent_s + took_s > config.time_cap and not repeat.interrupted:
            self._planned = min(self._planned, len(self._repeats) + 1)
        self._store(replace(repeat, server_samples=samples), steps, backend, in_flight)
        if repeat.timed_out or repeat.work.get("lost_replicas"):
            systems.stop(config.system)  # It may still be busy, or is not the system that was asked for.
        elif repeat.interrupted:
            raise KeyboardInterrupt
        is_refused = bool(steps) and is_bad_input(repeat)  # At any rate, and in any repeat.
        self.is_over = len(self._repeats) == self._planned or repeat.timed_out or is_refused
        if any(outcome.error_kind == "backend" for outcome in repeat.outcomes):
            self._folder.write_log(backend.log())
            systems.stop(config.system)
            self.is_over = True  # A system that crashed or hung is not waited for again.
        return time.monotonic() - began_at

    def _play(self, backend: System, in_flight: int, timeout_s: float | None) -> tuple[Repeat, list[Step]]:
        """Runs one repeat. Under a latency target, it also returns the rates that were tried."""
        config, tasks, frontend = self._config, self._workload.tasks, self._config.frontend
        if config.system.get("serial_branches"):
            frontend = replace(frontend, parallel=False)
        if config.measures_capacity:
            load = FixedRateLoad(
                replace(config, frontend=frontend), self._workload, backend, len(self._repeats), timeout_s
            )
            if not self._repeats and (refused := load.try_longest()):
                return refused[0], [refused[1]]
            if config.rate is None:
                return self._search.run(load, self._title())
            return load.run_until_sure(config.rate)
        offsets = self._workload.offsets[: len(tasks)]
        if config.rate is not None:
            offsets = arrival_offsets(len(tasks), config.rate, config.seed, config.burstiness)
        if backend.info().details.get("rehearses") and not self._repeats:  # Belady's rule learns its future.
            rehearsal = run_repeat(tasks, backend, in_flight, "rehearsal", frontend, offsets, timeout_s)
            if rehearsal.interrupted:
                return replace(rehearsal, outcomes=[]), []
        load_and_limits = in_flight, self._title(), frontend, offsets, timeout_s, config.profile
        return run_repeat(tasks, backend, *load_and_limits, batches=config.batches), []

    def result(self) -> Result | None:
        return self._result() if self._repeats else None

    def failure(self) -> str | None:
        if errors := [line for line in self.programs if line["error"]]:
            first = f"the first was {errors[0]['id']}: {errors[0]['error']}"
            return f"{len(errors)} of {len(self.programs)} program runs failed; {first}"
        return None if self.programs else NOTHING_ENDED

    def _add_quality(self, systems: Systems) -> None:
        try:
            if quality := systems.quality(self._config.system, self._config.model.path):
                self._setup["quality"] = quality
        except (Unsupported, ValueError) as error:  # As when the model does not fit on the CPU.
            self._warn([("quality", RunWarning("other", f"its quality is not measured: {error}"))])

    def _result(self) -> Result:
        setup = self._setup.copy()
        found = [RunWarning("other", text) for text in setup["warnings"]]
        found += self._warnings.values()
        found += [RunWarning("ceilings", text) for text in variation_in(self._probes)]
        setup["warnings"], setup["warning_kinds"] = [one.text for one in found], [one.kind for one in found]
        return build_result(setup, self._repeats, self._planned)

    def _warn(self, found: Iterable[tuple[object, RunWarning]]) -> None:
        """Prints and keeps one warning for each topic, naming the repeat that first showed it."""
        for topic, (kind, text) in found:
            if topic not in self._warnings:
                self._warnings[topic] = RunWarning(kind, f"{self._title()}: {text}")
                warn([self._warnings[topic].text])

    def _title(self) -> str:
        config, number = self._config, len(self._repeats) + 1
        return f"{self._workload.name} on {config.label}, repeat {number} of {config.repeats}"

    def _store(self, repeat: Repeat, steps: list[Step], backend: System, in_flight: int) -> None:
        """Writes the files anew after every repeat, so that even a killed run leaves its finished ones."""
        with interrupts_deferred():
            info, number = backend.info(), len(self._repeats)
            is_real = self._data.origin != "sample" and not info.model.get("random_weights")
            self._warn(warnings_of(repeat, in_flight))
            late = [text for text in info.warnings if text not in self._setup["warnings"]]
            self._warn((text, RunWarning("other", text)) for text in late)
            if self._config.profile or repeat.server_samples:
                self._events += Timeline(repeat, number).events()
                self._folder.write_profile(self._events)
            peak_mb = peak_memory_mb() if info.in_process else backend.peak_memory_mb()
            is_own_text = self._workload.source and "images" not in self._workload.needs
            if is_own_text and backend.is_own_engine and not (number or steps):
                self._setup["causes"] = causes_of_misses(repeat, backend)
            if not number:  # Only now, since a program may import as it runs.
                self._setup["modules"] = list(own_modules())
            self.programs += [program_line(one, number, repeat.started_at) for one in repeat.outcomes]
            self._calls += call_lines(repeat, number)
            judge = self._workload.is_correct if is_real else None
            record = measure(repeat, judge, peak_mb, info.details.get("kv_tokens"), self._config.target)
            self._add_extras(record, repeat, steps)
            self._repeats.append(record)
            self._spans.append(repeat.passes)
            # A better probe holds for the earlier repeats too.
            for record, spans in zip(self._repeats, self._spans, strict=True):
                metrics = record["metrics"]
                metrics["roofline"] = roofline(spans, best_of(self._probes), metrics["duration_s"])
            key = self._workload.key if self._workload.is_private else None
            lines = [without_text(line, key) for line in self.programs] if key else self.programs
            self._folder.write(self._result(), lines, self._calls)

    def _add_extras(self, record: RepeatRecord, repeat: Repeat, steps: list[Step]) -> None:
        add_groups(record, repeat.outcomes)
        if steps:
            record["steps"] = steps
        if is_search := self._config.mode == "search":
            record["metrics"]["capacity"] = capacity_of(steps)
        # A search that found no rate has only a run that tells nothing of what serving would cost.
        if (price := self._config.price_per_hour) and (not is_search or capacity_of(steps)):
            add_costs(record, repeat, price)

    def _describe(self, backend: System) -> Setup:
        config, workload, info = self._config, self._workload, backend.info()
        return {
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            **cast(Setup, self._labels),
            "warnings": [*self._data.warnings, *info.warnings],
            "inputs": local_inputs(config, workload),
            "workload": {
                "name": workload.name,
                "size": len(workload.tasks),
                "full_size": self._full_size,
                "data_source": self._data.origin,
                "stand_in": workload.stand_in,
                "is_sampled": workload.is_sampled or config.measures_capacity,  # Passes differ by system.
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
                "is_own_engine": backend.is_own_engine,
            },
            "model": info.model,
            "config": asdict(config),
            "environment": describe_environment(),
        }
