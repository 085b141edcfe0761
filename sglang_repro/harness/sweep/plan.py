"""An experiment is named sweeps, each made of lines of overrides. This lists their cells."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.measure.measurement import CUT_AT
from sglang_repro.harness.sweep.runner import Cell

SELECTORS = ("workload", "system")


def plan_experiment(experiment: RunConfig, given: Sequence[str], folder: Path) -> list[list[Cell]]:
    """The user's own overrides go last, and win. But a workload or a system of theirs selects cells."""
    chosen = {key: value.split(",") for key, value in _by_key(given).items() if key in SELECTORS}
    rest = [one for one in given if one.partition("=")[0] not in SELECTORS]
    if listed := [one for one in rest if len(_expand([one])) > 1]:
        raise ValueError(f"{listed[0]}: in an experiment, only workload= and system= take several values")
    sweeps = []
    for name, lines in experiment.sweeps.items():
        cells = []
        for number, overrides in enumerate(one for line in lines for one in _expand(line.split())):
            choices = {"workload": "mmlu", "system": "sglang"} | _by_key(overrides)
            if all(choices[key] in values for key, values in chosen.items()):
                composed = compose("run", [*overrides, *rest])
                composed.sweeps = {}  # Resolving them for each cell would be slow.
                config = cast(RunConfig, OmegaConf.to_object(composed))
                config.lists, config.out = {}, str(folder)
                cells.append(
                    Cell(config, folder / name / f"{number}_{choices['workload']}_{choices['system']}")
                )
        sweeps += [cells] * bool(cells)
    if not sweeps:
        raise ValueError("the experiment has no cell of that workload and system")
    return sweeps


def describe_duration(cells: Sequence[Cell]) -> str:
    capped = [cell.config.time_cap for cell in cells if not cell.config.is_simulated]
    if not capped:
        return f"{len(cells)} cells, all simulated."
    if None in capped:
        return f"{len(cells)} cells, with no time cap."
    minutes = sum(cap or 0 for cap in capped) / 60
    return f"{len(cells)} cells: about {minutes:.0f} minutes by their caps, and {CUT_AT} times that at most."


def _expand(overrides: list[str]) -> list[list[str]]:
    (batch,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(overrides), None)
    return list(map(list, dict.fromkeys(map(tuple, batch))))  # A value listed twice is one cell.


def _by_key(overrides: Sequence[str]) -> dict[str, str]:
    return dict(one.split("=", 1) for one in overrides)
