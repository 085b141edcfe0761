"""`python -m sglang_repro.serve port=30000`: the engine over HTTP."""

import os
import re
import sys
from dataclasses import dataclass, field, fields
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig

from sglang_repro.command import exit_on_bad_input, run_command
from sglang_repro.harness.config import ModelConfig, class_attribute, system_factory

KEY_VARIABLE = "SGLANG_REPRO_API_KEY"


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


def take_texts(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Hydra would read `007` as a number and `null` as none, and would print the key in its reports."""
    rest, texts = [], {}
    for argument in arguments:
        if found := re.fullmatch(r"""\+*(api_key|served_model)=(["']?)(.*)\2""", argument, re.DOTALL):
            texts[found[1]] = found[3]
        else:
            rest.append(argument)
    return rest, texts


def listen() -> None:
    sys.argv[1:], texts = take_texts(sys.argv[1:])
    if KEY_VARIABLE in os.environ:  # The engine's other processes have no need of it either.
        texts.setdefault("api_key", os.environ.pop(KEY_VARIABLE))

    @hydra.main(config_path="pkg://sglang_repro.configs", config_name="serve", version_base="1.3")
    def configured(config: DictConfig) -> None:
        from sglang_repro.runtime.serving.server import ServerOptions, serve  # Loads torch; --help need not.

        with exit_on_bad_input():
            is_ours = class_attribute(config.system, "is_own_engine")
            if not is_ours or class_attribute(config.system, "is_simulated"):
                raise ValueError(f"system={config.system.name} cannot be served; only system=sglang can")
            settings = {option.name: config[option.name] for option in fields(ServerOptions)}
            settings |= texts
            serve(system_factory(config.system), ServerOptions(**settings))

    configured()


if __name__ == "__main__":
    run_command(listen)
