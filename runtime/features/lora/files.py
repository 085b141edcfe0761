"""Reads a LoRA adapter, as PEFT saves it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from sglang_repro.inputs.checkpoint import Repository, read_json
from sglang_repro.runtime.models.weights import NESTED, mapped

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# Settings that are read here, that show in which tensors there are, or that matter only in training.
_HARMLESS = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
# Any other must be off, so that what a later PEFT adds is refused too.
_OFF: tuple[Any, ...] = (None, False, [], {})
_IMPLEMENTED: Mapping[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": ("none",),
    # The others, such as "pissa" and "loftq", also change the base weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class Factors(NamedTuple):
    """An adapter adds `up @ down` to a matrix."""

    down: Tensor
    """[rank, inputs]"""
    up: Tensor
    """[outputs, rank], with the scale in it."""


def read_adapter(name: str, path: str, sees_images: bool) -> dict[str, Factors]:
    """The adapter's factors, by the `plain_name` of each module that it changes."""
    if not isinstance(name, str):
        raise ValueError(f"an adapter's name must be a string, not {name!r}")
    adapter, factors = _Adapter(path), {}
    if not (tensors := mapped(adapter.weight_file())):
        raise ValueError(f"adapter {name!r} has no tensors")
    names = {key: key.removeprefix("base_model.model.") for key in tensors}
    if not sees_images and any(map(NESTED.match, names.values())):  # No text passes through a tower.
        tensors = {key: tensors[key] for key, own in names.items() if NESTED.match(own) or "lm_head" in own}
    for key in tensors:
        if not _FACTOR.fullmatch(key):
            raise ValueError(f"adapter {name!r} has the tensor {key}, which is not implemented")
    for module in {_FACTOR.sub(r"\1", key) for key in tensors}:
        rank, scale = adapter.rank_and_scale(module)
        down, up = (tensors.get(f"base_model.model.{module}.lora_{factor}.weight") for factor in "AB")
        if down is None or up is None or not down.shape[:-1] == up.shape[1:] == (rank,):
            raise ValueError(f"adapter {name!r} lacks a lora_A and a lora_B of rank {rank} for {module}")
        factors[plain_name(module)] = own = Factors(down.float(), up.float() * scale)
        if not all(one.isfinite().all() for one in own):  # It would fail the others in its batch.
            raise ValueError(f"adapter {name!r} has numbers that are not finite in {module}")
    return factors


def plain_name(module: str) -> str:
    """Checkpoints and adapters differ in what they put before a layer's name."""
    return NESTED.sub("model.", module).removeprefix("transformer.")


class _Adapter(Repository):
    kind, config_file = "adapter", "adapter_config.json"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"lora_paths must map each name to a folder or a Hub name, not to {path!r}")
        super().__init__(os.fspath(path))
        self._settings = read_json(self.folder / self.config_file)
        for name, value in ({"peft_type": None} | self._settings).items():
            if name not in _HARMLESS and value not in _IMPLEMENTED.get(name, _OFF):
                raise ValueError(f"adapter {self.name!r} has {name}={value!r}, which is not implemented")

    def weight_file(self) -> Path:
        found = self.file("adapter_model.safetensors") or self.file("adapter_model.bin")
        return found or self._required_file("adapter_model.safetensors")

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        try:
            rank = self._of(module, "r", "rank_pattern")
            alpha = self._of(module, "lora_alpha", "alpha_pattern")
            return rank, float(alpha / (rank**0.5 if self._settings.get("use_rslora") else rank))
        except (TypeError, AttributeError, ZeroDivisionError, re.error) as error:
            raise ValueError(f"adapter {self.name!r} has no usable r and lora_alpha: {error}") from None

    def _of(self, module: str, setting: str, exceptions: str) -> Any:
        """The first exception whose pattern matches the end of the module's name, or else the setting."""
        for pattern, value in (self._settings.get(exceptions) or {}).items():
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        return self._settings.get(setting, 8)  # PEFT's default for both.
