"""`python -m sglang_repro.run workload=mmlu system=sglang`: one measurement, or with `-m` a sweep."""

from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from sglang_repro.command import exit_on_bad_input, run_command
from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.experiment import run_experiment
from sglang_repro.harness.results import require_unused
from sglang_repro.harness.sweep import Cell, Sweep

UNWRAPPED = 400

ConfigStore.instance().store(name="run_schema", node=RunConfig)


class RefuseUsedSweepFolder(Callback):
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with exit_on_bad_input():  # Hydra would turn the error itself into a warning.
            if not config.resume:
                require_unused(Path(config.hydra.sweep.dir))


def main() -> None:
    cells: list[Cell] = []

    @hydra.main(config_path="pkg://sglang_repro.configs", config_name="run", version_base="1.3")
    def measure(raw: DictConfig) -> None:
        config, settings = cast(RunConfig, OmegaConf.to_object(raw)), HydraConfig.get()
        if settings.mode == RunMode.MULTIRUN:  # Hydra only lists the cells, since they are to take turns.
            cells.append(Cell(config, Path(settings.sweep.dir, settings.sweep.subdir)))
            return
        with exit_on_bad_input():
            if config.resume:
                raise ValueError("resume=true is for a sweep, which -m starts")
            run_experiment(config, Path(config.out).expanduser())

    measure()
    if cells:
        _run_sweep(cells)


def _run_sweep(cells: list[Cell]) -> None:
    from sglang_repro.analysis.comparison import comparison_table  # Slow to import.

    sweep, folder = Sweep(cells), cells[0].path.parent
    try:
        sweep.run()
    finally:
        table = comparison_table(folder)
        with (folder / "comparison.md").open("w", encoding="utf-8") as file:
            Console(file=file, width=UNWRAPPED).print(table)
        Console(width=None if Console().is_terminal else UNWRAPPED).print(table)
        print(f"Results: {folder}")
    if sweep.failures:
        raise ValueError(
            f"{len(sweep.failures)} of the sweep's cells failed; the first was {sweep.failures[0]}"
        )


if __name__ == "__main__":
    run_command(main)
