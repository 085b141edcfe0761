"""A LoRA adapter's files and settings, as PEFT saves them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang_repro.inputs.checkpoint import Repository, read_json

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


class Adapter(Repository):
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
            rank, alpha = (
                self._of(module, "r", "rank_pattern"),
                self._of(module, "lora_alpha", "alpha_pattern"),
            )
            return rank, float(alpha / (rank**0.5 if self._settings.get("use_rslora") else rank))
        except (TypeError, AttributeError, ZeroDivisionError, re.error) as error:
            raise ValueError(f"adapter {self.name!r} has no usable r and lora_alpha: {error}") from None

    def _of(self, module: str, setting: str, exceptions: str) -> Any:
        """The first exception whose pattern matches the end of the module's name, or else the setting."""
        for pattern, value in (self._settings.get(exceptions) or {}).items():
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        return self._settings.get(setting, 8)  # PEFT's default for both.
