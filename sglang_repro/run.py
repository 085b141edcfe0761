"""`python -m sglang_repro.run workload=mmlu system=sglang`: one measurement, or with `-m` a sweep."""

from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from sglang_repro.command import exit_on_bad_input, run_command
from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.experiment import run_experiment
from sglang_repro.harness.results import require_unused

ConfigStore.instance().store(name="run_schema", node=RunConfig)


class RefuseUsedSweepFolder(Callback):
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with exit_on_bad_input():  # Hydra would turn the error itself into a warning.
            require_unused(Path(config.hydra.sweep.dir))


@hydra.main(config_path="pkg://sglang_repro.configs", config_name="run", version_base="1.3")
def measure(raw: DictConfig) -> None:
    hydra_config = HydraConfig.get()
    if hydra_config.mode == RunMode.MULTIRUN:
        # Hydra goes on with the other cells after a failure, and at the end says which one failed.
        run_experiment(_typed(raw), Path(hydra_config.sweep.dir, hydra_config.sweep.subdir))
    else:
        with exit_on_bad_input():
            run_experiment(_typed(raw), Path(raw.out).expanduser())


def _typed(raw: DictConfig) -> RunConfig:
    return cast(RunConfig, OmegaConf.to_object(raw))


if __name__ == "__main__":
    run_command(measure)
