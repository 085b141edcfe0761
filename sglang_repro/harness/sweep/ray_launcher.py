"""A sweep under Hydra's Ray launcher: each cell has a whole machine, and sends its results back."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, flag_override

from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.measure.measurement import load_workload, run_experiment
from sglang_repro.harness.sweep.resume import require_same_inputs
from sglang_repro.protocol import Unsupported
from sglang_repro.results.folder import ResultFolder, finished_result, require_same_cell, set_aside

STORE = "sglang-repro results"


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


def open_store(folder: Path) -> Any:
    """An actor on this machine that keeps the sweep's folder, for as long as its handle is held."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return (
        ray.remote(_ResultStore)
        .options(name=STORE, num_cpus=0, scheduling_strategy=here)
        .remote(folder.resolve())
    )


def run_remote_cell(config: RunConfig, name: str) -> None:
    """The machines need share no disk. Whatever goes wrong ends this cell alone."""
    import ray

    store = ray.get_actor(STORE)
    # Not `ray.get`, which would lend this job's cores to the next one while it waits.
    if stored := store.finished.remote(name, asdict(config)).future().result():
        require_same_inputs(name, stored, config, load_workload(config)[0])
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            if config.system.get("replicas", 1) != 1:
                raise Unsupported("replicas would share machines with the Ray launcher's other cells")
            run_experiment(config, folder)
        except Exception as error:
            if not (folder / "result.json").exists():
                ResultFolder(folder).write_gap(config.workload_module, asdict(config), error)
        store.save.remote(name, {file.name: file.read_bytes() for file in folder.iterdir()}).future().result()


class _ResultStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def finished(self, name: str, config: dict[str, Any]) -> dict[str, Any] | None:
        require_same_cell(self._folder / name, config)
        return finished_result(self._folder / name)

    def save(self, name: str, files: dict[str, bytes]) -> None:
        set_aside(folder := self._folder / name)
        folder.mkdir(parents=True, exist_ok=True)
        for file in sorted(files):
            (folder / file).write_bytes(files[file])
