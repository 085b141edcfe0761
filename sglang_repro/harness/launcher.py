"""A sweep under Hydra's Ray launcher: each cell has a whole machine, and sends its results home."""

import os
import tempfile
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, flag_override

from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.experiment import run_experiment
from sglang_repro.harness.results import ResultFolder, is_finished, require_same_cell, set_aside
from sglang_repro.protocol import Unsupported

HOME_NODE, HOME_FOLDER = "SGLANG_REPRO_HOME_NODE", "SGLANG_REPRO_HOME_FOLDER"


def uses_ray(settings: Any) -> bool:
    return str(settings.launcher["_target_"]).endswith(".RayLauncher")


def reserve_whole_machines(settings: DictConfig) -> None:
    """A job asks for all that the largest machine has. So no two share one, and all get alike ones."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, cpus = max((node.get("GPU", 0), node.get("CPU", 0)) for node in nodes)
    if not cpus:
        raise ValueError("the Ray cluster has no machine with CPUs")
    with flag_override(settings, ["readonly", "struct"], False):
        # Not tried again after a crash, and in a new process each time.
        settings.launcher.ray.remote = {"num_cpus": cpus, "num_gpus": gpus, "max_calls": 1, "max_retries": 0}
        settings.job.env_set[HOME_NODE] = ray.get_runtime_context().get_node_id()
        settings.job.env_set[HOME_FOLDER] = str(Path(settings.sweep.dir).resolve())


def run_away_from_home(config: RunConfig, name: str) -> None:
    """The machines need share no disk. Whatever goes wrong ends this cell alone."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def at_home(function: Any, *arguments: Any) -> Any:
        there = NodeAffinitySchedulingStrategy(os.environ[HOME_NODE], soft=False)
        task: Any = ray.remote(num_cpus=0, scheduling_strategy=there)(function)
        return ray.get(task.remote(Path(os.environ[HOME_FOLDER], name), *arguments))

    if at_home(_is_measured, asdict(config)):
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            if config.system.get("replicas", 1) != 1:
                raise Unsupported("replicas would share machines with the Ray launcher's other cells")
            run_experiment(config, folder)
        except Exception as error:
            if not (folder / "result.json").exists():
                status = "unsupported" if isinstance(error, Unsupported) else "failed"
                reason = " ".join(str(error.__cause__ or error).split())
                ResultFolder(folder).write_gap(name.partition("_")[2], asdict(config), status, reason)
                ResultFolder(folder).write_log(traceback.format_exc())
        at_home(_store, {file.name: file.read_bytes() for file in folder.iterdir()})


def _is_measured(folder: Path, config: dict[str, Any]) -> bool:
    require_same_cell(folder, config)
    return is_finished(folder)


def _store(folder: Path, files: dict[str, bytes]) -> None:
    set_aside(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name in sorted(files):
        (folder / name).write_bytes(files[name])
