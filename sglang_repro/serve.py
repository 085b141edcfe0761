"""`python -m sglang_repro.serve port=30000`: the engine over HTTP."""

from dataclasses import dataclass, field, fields
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig

from sglang_repro.command import exit_on_bad_input, run_command
from sglang_repro.harness.config import ModelConfig, system_factory


@dataclass
class ServeConfig:
    system: Any = MISSING
    model: ModelConfig = field(default_factory=ModelConfig)
    device: str = MISSING
    seed: int = MISSING
    host: str = MISSING
    port: int = MISSING
    api_key: str | None = None
    served_model: str | None = None
    max_body_bytes: int = MISSING
    max_queue: int = MISSING


ConfigStore.instance().store(name="serve_schema", node=ServeConfig)


@hydra.main(config_path="pkg://sglang_repro.configs", config_name="serve", version_base="1.3")
def listen(config: DictConfig) -> None:
    from sglang_repro.runtime.serving.server import ServerOptions, serve  # Loads torch; --help need not.

    with exit_on_bad_input():
        if config.system.name != "sglang":
            raise ValueError(f"system={config.system.name} cannot be served; only system=sglang can")
        options = ServerOptions(**{option.name: config[option.name] for option in fields(ServerOptions)})
        serve(system_factory(config.system), options)


if __name__ == "__main__":
    run_command(listen)
