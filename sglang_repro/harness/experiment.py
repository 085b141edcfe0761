"""One measurement, from its config to its result files."""

import gc
import sys
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.console import Console

from sglang_repro.harness.config import RunConfig, factory, system_factory
from sglang_repro.harness.data import DataSource
from sglang_repro.harness.driver import Repeat, poisson_offsets, run_repeat, warm_up
from sglang_repro.harness.environment import describe_environment, peak_memory_mb, reset_peak_memory
from sglang_repro.harness.interrupts import interrupts_deferred
from sglang_repro.harness.metrics import measure
from sglang_repro.harness.results import ResultFolder, build_result, program_lines
from sglang_repro.harness.summary import summary_table
from sglang_repro.harness.workload import Workload
from sglang_repro.lang.settings import Frontend
from sglang_repro.protocol import Backend


def run_experiment(config: RunConfig, out: Path) -> None:
    """Raises ValueError on bad input, and if any program failed, once the result is stored."""
    config.check()
    with ResultFolder(out) as folder:
        gc.collect()
        reset_peak_memory()
        data = DataSource(config.data.dir)
        workload: Workload = factory(config.workload)(data)
        _warn(data.warnings)
        backend: Backend = system_factory(config.system)()
        try:
            _warn(backend.info().warnings)
            _Measurement(config, workload, data, backend, folder).run()
        finally:
            backend.shutdown()


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


class _Measurement:
    def __init__(
        self, config: RunConfig, workload: Workload, data: DataSource, backend: Backend, folder: ResultFolder
    ) -> None:
        self._config, self._workload, self._backend, self._folder = config, workload, backend, folder
        is_real = data.origin != "sample" and not backend.info().model.get("random_weights")
        self._is_correct = workload.is_correct if is_real else None
        self._repeats: list[dict[str, Any]] = []
        self._programs: list[dict[str, Any]] = []
        info = backend.info()
        self._setup = {
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "warnings": [*data.warnings, *info.warnings],
            "workload": {
                "name": workload.name,
                "size": len(workload.tasks),
                "data_source": data.origin,
                "stand_in": workload.stand_in,
                "fingerprint": workload.fingerprint(),
            },
            "system": {
                "name": config.system["name"],
                "label": str(config.system.get("label") or config.system["name"]),
                "version": info.version,
                "dtype": info.dtype,
                "kernels": info.kernels,
                **info.details,
            },
            "model": info.model,
            "config": asdict(config),
            "environment": describe_environment(),
        }

    def run(self) -> None:
        config, tasks = self._config, self._workload.tasks
        frontend = Frontend(**asdict(config.frontend))
        in_flight = 1 if self._workload.is_serial else config.programs_in_flight
        offsets = [] if config.rate is None else poisson_offsets(len(tasks), config.rate, config.seed)
        try:
            warm_up(self._backend, in_flight)
            for number in range(config.repeats):
                label = f"repeat {number + 1} of {config.repeats}"
                repeat = run_repeat(tasks, self._backend, in_flight, label, frontend, offsets)
                self._store(repeat)
                if repeat.interrupted:
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            if not self._repeats:
                self._store(Repeat([], started_at=0.0, interrupted=True, work={}))
            self._show()
            raise
        self._show()
        if errors := [line for line in self._programs if line["error"]]:
            raise ValueError(
                f"{len(errors)} of {len(self._programs)} program runs failed; "
                f"the first was {errors[0]['id']}: {errors[0]['error']}"
            )

    def _store(self, repeat: Repeat) -> None:
        """After every repeat, so that even a killed run leaves its finished ones."""
        with interrupts_deferred():
            self._programs += program_lines(repeat, len(self._repeats))
            peak_mb = peak_memory_mb() if self._backend.info().in_process else None
            self._repeats.append(measure(repeat, self._is_correct, peak_mb))
            self._folder.write(self._result(), self._programs)

    def _result(self) -> dict[str, Any]:
        return build_result(self._setup, self._repeats, self._config.repeats)

    def _show(self) -> None:
        result = self._result()
        if result["status"] != "failed":
            Console().print(summary_table(result))
        print(f"Results: {self._folder.path}")
