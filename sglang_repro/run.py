"""`python -m sglang_repro.run workload=mmlu system=sglang`: one measurement, or with `-m` a sweep."""

import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from sglang_repro.analysis.markup.markdown import markdown_table, printable
from sglang_repro.analysis.markup.terminal import print_table
from sglang_repro.analysis.statistics.capacity import capacity_rows
from sglang_repro.analysis.statistics.comparison import comparison_rows
from sglang_repro.analysis.statistics.labels import provenance
from sglang_repro.command import exit_on_bad_input, run_command
from sglang_repro.harness.config import RunConfig, factory
from sglang_repro.harness.measure.measurement import run_experiment
from sglang_repro.harness.sweep.plan import describe_duration, plan_experiment
from sglang_repro.harness.sweep.progress import Countdown
from sglang_repro.harness.sweep.ray_launcher import (
    open_store,
    reserve_whole_machines,
    run_remote_cell,
    uses_ray,
)
from sglang_repro.harness.sweep.runner import Cell, Sweep
from sglang_repro.results.cells import load_cells
from sglang_repro.results.folder import locked, require_open_to_sweep, require_unused
from sglang_repro.results.own_files import write_own
from sglang_repro.results.secrets import without_secrets

ConfigStore.instance().store(name="run_schema", node=RunConfig)


class PrepareSweep(Callback):
    def __getstate__(self) -> dict[str, Any]:
        """Ray's launcher sends the callbacks with each job, but the folder's lock stays here."""
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with exit_on_bad_input(), ExitStack() as lock:  # Hydra would turn the error itself into a warning.
            _require_no_secret_in_names(config.hydra)
            require_open_to_sweep(Path(config.hydra.sweep.dir), config.resume)
            lock.enter_context(locked(Path(config.hydra.sweep.dir)))  # Before Hydra writes anything there.
            if uses_ray(config.hydra):
                from sglang_repro.runtime.parallel.cluster import connect

                connect(config.hydra.launcher.ray.init.address)  # The launcher's own start is not private.
                reserve_whole_machines(config.hydra)
                self._store = open_store(Path(config.hydra.sweep.dir))
                self._lock = lock.pop_all()  # Only Ray's cells run as Hydra's jobs. `main` locks for others.

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        if uses_ray(config.hydra):
            with exit_on_bad_input(), self._lock:
                _require_no_failure(_show_comparison(Path(config.hydra.sweep.dir)))


def main() -> None:
    cells: list[Cell] = []
    experiment: list[list[Cell]] = []

    @hydra.main(config_path="pkg://sglang_repro.configs", config_name="run", version_base="1.3")
    def measure(raw: DictConfig) -> None:
        config, settings = cast(RunConfig, OmegaConf.to_object(raw)), HydraConfig.get()
        is_sweep, out = settings.mode == RunMode.MULTIRUN, Path(config.out).expanduser()
        if is_sweep and not (config.sweeps or config.study):
            if uses_ray(settings):
                run_remote_cell(config, settings.sweep.subdir)
            else:  # Hydra only lists the cells, since they are to take turns.
                cells.append(Cell(config, Path(settings.sweep.dir, settings.sweep.subdir)))
            return
        if is_sweep:
            with suppress(OSError):
                Path(settings.runtime.output_dir).rmdir()  # Hydra's job writes nothing of its own.
        with exit_on_bad_input():  # Hydra would add a line to the error.
            if config.study:
                if not is_sweep:  # A sweep's folder has been checked.
                    require_unused(out)
                factory(config.study)(out=out, data_dir=config.data.dir)
            elif config.sweeps:
                experiment[:] = experiment or _plan(config, settings)
            else:
                _measure_one(config, out)

    measure()
    by_folder = {listed[0].path.parent: listed for listed in [*experiment, cells] if listed}
    with ExitStack() as locks:
        for folder in {*by_folder, *(Path(listed[0].config.out) for listed in experiment)}:
            locks.enter_context(locked(folder))
        countdown = Countdown({cell.path: cell.config for listed in by_folder.values() for cell in listed})
        sweeps = {folder: Sweep(listed, countdown) for folder, listed in by_folder.items()}
        for folder, sweep in sweeps.items():
            try:
                sweep.run()
            finally:
                _show_comparison(folder)
    _require_no_failure([failure for sweep in sweeps.values() for failure in sweep.failures])


def _measure_one(config: RunConfig, out: Path) -> None:
    if config.resume:
        raise ValueError("resume=true is for a sweep, which -m starts")
    run_experiment(config, out)
    for row in capacity_rows(load_cells(out)[0]) if config.measures_capacity else ():
        print_table([{"Capacity": name, "": value} for name, value in list(row.items())[2:]])


def _require_no_secret_in_names(settings: DictConfig) -> None:
    given = list(settings.overrides.task)
    if "override_dirname" in str(settings.sweep) and without_secrets(given) != given:
        raise ValueError("override_dirname would put a password or a key in the name of a folder")


def _plan(config: RunConfig, settings: Any) -> list[list[Cell]]:
    if settings.mode != RunMode.MULTIRUN or uses_ray(settings):
        raise ValueError("an experiment needs -m, and runs on one machine")
    given = [one for one in sys.argv[1:] if "=" in one and not one.startswith(("-", "hydra."))]
    sweeps = plan_experiment(config, given, Path(settings.sweep.dir))
    print(describe_duration([cell for cells in sweeps for cell in cells]), file=sys.stderr)
    if config.preflight:
        from sglang_repro.runtime.worker.preflight import require_room_and_weights

        require_room_and_weights(config.model.path, config.system["kv_tokens"] or 0)
    return sweeps


def _show_comparison(folder: Path) -> list[str]:
    """Returns the cells that failed."""
    cells, problems = load_cells(folder)
    tables = [rows for rows in (comparison_rows(cells), capacity_rows(cells)) if rows]
    for rows in tables:
        print_table(rows)
    text = "\n".join(markdown_table(rows, provenance(cells)) for rows in tables)
    write_own(folder, {"comparison.md": text.encode()}, was_ours=True)
    print(f"Results: {folder}")
    return problems + [f"{cell.path.name}: {cell.failure}" for cell in cells if cell.failure]


def _require_no_failure(failures: list[str]) -> None:
    if failures:
        raise ValueError(
            f"{len(failures)} of the sweep's cells failed; the first was {printable(failures[0])}"
        )


if __name__ == "__main__":
    run_command(main)
