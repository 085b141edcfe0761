"""Many measurements. Those of one workload take turns, a repeat each, so a slow spell hits them alike."""

import glob
import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from sglang_repro.harness.config import RunConfig, class_attribute
from sglang_repro.harness.data.workload import Workload
from sglang_repro.harness.measure.measurement import Measurement, load_workload, program_count
from sglang_repro.harness.sweep.progress import Countdown
from sglang_repro.harness.sweep.resume import require_same_inputs
from sglang_repro.harness.systems.running import Systems
from sglang_repro.protocol import Unsupported
from sglang_repro.results.cells import all_unsupported, grouped
from sglang_repro.results.folder import ResultFolder, finished_result, require_same_cell, set_aside


class Cell(NamedTuple):
    config: RunConfig
    path: Path
    companion_of: Path | None = None
    """If this runs only the programs that a slow system runs: the cell that runs them all."""


class Sweep:
    def __init__(self, cells: Sequence[Cell], countdown: Countdown) -> None:
        self._countdown = countdown
        for cell in cells:
            cell.config.check()
            require_same_cell(cell.path, asdict(cell.config))
        _require_own_urls([cell.config.system for cell in cells])
        ignored = {"system": None, "frontend": None}
        self._groups = list(grouped(cells, lambda cell: json.dumps(asdict(cell.config) | ignored)).values())
        for group in self._groups:
            _require_unchanged(group)
        self._identity = uuid.uuid4().hex[:12]
        self.failures: list[str] = []

    def run(self) -> None:
        with closing(Systems()) as systems:
            for number, group in enumerate(self._groups):
                systems.keep_only(cell.config.system for later in self._groups[number:] for cell in later)
                self._run_group(group, systems)

    def _run_group(self, group: list[Cell], systems: Systems) -> None:
        try:
            workload, data = load_workload(group[0].config)
        except (ValueError, OSError) as error:
            for cell in group:
                if not finished_result(cell.path):
                    set_aside(cell.path)
                    self._leave_gap(cell, cell.config.workload_module, error)
            return
        with ExitStack() as folders:
            running = []
            for cell in [*group, *_companions(group, workload)]:
                if not finished_result(cell.path):
                    if cell.companion_of:
                        self._countdown.add_companion(cell.path, cell.config, cell.companion_of)
                    set_aside(cell.path)
                    folder = folders.enter_context(ResultFolder(cell.path))
                    labels = {"sweep": self._identity, "is_companion": cell.companion_of is not None}
                    with self._isolated(cell, workload, systems):
                        running.append((cell, Measurement(cell.config, workload, data, folder, **labels)))
            while running:
                cell, measurement = running.pop(0)
                with self._isolated(cell, workload, systems):
                    self._countdown.announce(cell.path)
                    self._countdown.record(cell.path, measurement.run_round(systems))
                    if not measurement.is_over:
                        running.append((cell, measurement))
                        continue
                    self._countdown.close(cell.path)
                    if (failure := measurement.failure()) and not all_unsupported(measurement.programs):
                        self.failures.append(f"{cell.path.name}: {failure}")

    @contextmanager
    def _isolated(self, cell: Cell, workload: Workload, systems: Systems) -> Iterator[None]:
        """Whatever goes wrong with one system ends its own cell."""
        try:
            yield
        except Exception as error:
            self._leave_gap(cell, workload.name, error)
            if not isinstance(error, Unsupported):
                systems.stop(cell.config.system)

    def _leave_gap(self, cell: Cell, workload: str, error: Exception) -> None:
        self._countdown.close(cell.path)
        ResultFolder(cell.path).write_gap(workload, asdict(cell.config), error)
        if not isinstance(error, Unsupported):
            self.failures.append(f"{cell.path.name}: {' '.join(str(error).split())}")


def _require_own_urls(systems: list[dict[str, object]]) -> None:
    """If only one of two servers were flushed, the other would win by its warm cache."""

    def host(url: object) -> str:
        return urlsplit(str(url)).netloc.rpartition("@")[2]

    hosts = {host(system.get("base_url")) for system in systems}
    for system, key in product(systems, ("flush_url", "metrics_url")):
        if host(system.get(key)) in hosts - {"", host(system.get("base_url"))}:
            raise ValueError(f"system.{key} is on only one of the servers; give just its path, from the /")


def _require_unchanged(group: list[Cell]) -> None:
    finished = [
        (path, stored, cell.config)
        for cell in group
        for path in [cell.path, *cell.path.parent.glob(f"{glob.escape(cell.path.name)}_first_*")]
        if (stored := finished_result(path))
    ]
    if finished:
        workload, _ = load_workload(group[0].config)
        for path, stored, config in finished:
            require_same_inputs(path, stored, config, workload)


def _companions(group: list[Cell], workload: Workload) -> list[Cell]:
    """Extra cells that run our engine, at each of its precisions, on just a slow system's programs."""
    firsts: dict[tuple[object, object], Cell] = {}
    for cell in group:
        system = cell.config.system
        is_stand_in = cell.config.is_simulated or system.get("serial_branches")
        if class_attribute(system, "is_own_engine") and not is_stand_in:
            firsts.setdefault((system.get("dtype"), system.get("quantization")), cell)
    shares = {
        program_count(cell.config, workload): cell.config.system.get("program_share", 1) for cell in group
    }
    return [
        Cell(
            replace(ours.config, system={**ours.config.system, "program_share": share}),
            ours.path.with_name(f"{ours.path.name}_first_{count}"),
            companion_of=ours.path,
        )
        for ours in firsts.values()
        for count, share in shares.items()
        if count != program_count(ours.config, workload)
    ]
