"""Other engines' ways of scheduling, each a file in engines/ that gives values to some of our settings."""

from functools import cache
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

FOLDER = Path(__file__).parent / "engines"
ENGINES = tuple(sorted(file.stem for file in FOLDER.glob("*.yaml")))


@cache
def engine_file(engine: str) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(FOLDER / f"{engine}.yaml")))


def engine_rules(engine: object) -> dict[str, Any]:
    if engine not in ENGINES:
        raise ValueError(f"engine={engine} is not known; choose {', '.join(ENGINES)}")
    return dict(engine_file(str(engine))["rules"])
