"""A model's sizes and a tokenizer, by any name that `run` takes, for commands that read no weights."""

from importlib.resources import files

from omegaconf import OmegaConf

from sglang_repro.inputs.checkpoint import Checkpoint


def checkpoint_named(name: str) -> Checkpoint:
    """A preset, a Hub name or a folder. A preset that has a whole shape needs no access to its model."""
    presets = {one.name: one for one in files("sglang_repro.configs").joinpath("model").iterdir()}
    if (file := presets.get(f"{name}.yaml")) is None:
        return Checkpoint(name)
    preset = OmegaConf.to_container(OmegaConf.create(file.read_text("utf-8")))
    assert isinstance(preset, dict)
    shape = preset.get("shape") or {}
    return Checkpoint.of_shape(preset["path"], shape) if "model_type" in shape else Checkpoint(preset["path"])
