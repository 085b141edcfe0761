"""Other engines' ways of scheduling, each a file in engines/ that gives values to some of our settings."""

from functools import cache
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from sglang_repro.protocol import require_choice

FOLDER = Path(__file__).parent / "engines"
ENGINES = tuple(sorted(file.stem for file in FOLDER.glob("*.yaml")))


@cache
def engine_file(engine: str) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(FOLDER / f"{engine}.yaml")))


def engine_rules(engine: object) -> dict[str, Any]:
    require_choice("engine", engine, ENGINES)
    return dict(engine_file(str(engine))["rules"])
