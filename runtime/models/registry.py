"""Which class runs which architecture."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.devices import CPU
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.runtime.models import foreign_formats
from sglang_repro.runtime.models.model import Model
from sglang_repro.runtime.models.vision_towers import TOWERS
from sglang_repro.runtime.models.weights import RandomWeights, Weights

# By the `model_type` of config.json: a class, or its file and name in this folder.
_MODELS: dict[str, type[Model] | str] = {
    "gpt2": "gpt2:GPT2",
    "llama": "llama:Llama",
    "ministral": "llama:Llama",
    "mistral": "llama:Llama",
    "mixtral": "mixtral:Mixtral",
    "qwen2": "llama:Llama",
    "qwen3": "llama:Llama",
    "qwen3_5_moe_text": "qwen3_5:Qwen3_5",
    "qwen3_5_text": "qwen3_5:Qwen3_5",
    "qwen3_moe": "mixtral:Qwen3Moe",
}
_ON_TRANSFORMERS = "on_transformers.model:TransformersModel"
_NO_CLASS = (
    "Transformers has no class for it, and a checkpoint's own code is never run; see sgl.register_model"
)
_WRITES_TEXT = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def register_model(model_type: str, cls: type[Model]) -> None:
    """Engines made from now on run this class on checkpoints whose config.json has this `model_type`."""
    if not (isinstance(model_type, str) and isinstance(cls, type) and issubclass(cls, Model)):
        raise ValueError(f"register_model takes a name and a subclass of Model, not {model_type!r}, {cls!r}")
    _MODELS[model_type] = cls


def native_class(checkpoint: Checkpoint) -> type[Model] | str | None:
    outer, inner = checkpoint.config.get("model_type"), str(checkpoint.text_config.get("model_type"))
    is_plain = not checkpoint.has_vision or outer in TOWERS or inner == f"{outer}_text"
    return _MODELS.get(inner) if is_plain else None


def _choose(checkpoint: Checkpoint, implementation: str) -> tuple[type[Model], ModelConfig]:
    """With `auto`, Transformers' class also takes the settings that a file of ours refuses."""
    native, kind = native_class(checkpoint), checkpoint.config.get("model_type")
    if implementation == "auto" and isinstance(native, type):
        implementation = "native"  # A user's class has the last word.
    named = checkpoint.config.get("architectures") or []
    classes = [native] if native and implementation != "transformers" else []
    classes += [_ON_TRANSFORMERS] if kind in CONFIG_MAPPING and implementation != "native" else []
    reason = "model_impl=native has no class for it" if implementation == "native" else _NO_CLASS
    if named and not any(name.endswith(_WRITES_TEXT) for name in named):
        classes, reason = [], "it generates no text"
    for found in classes:
        cls = pkgutil.resolve_name(f"{__package__}.{found}") if isinstance(found, str) else found
        try:
            return cls, cls.configure(checkpoint)
        except ValueError as error:
            reason = str(error)
    raise ValueError(
        f"the architecture {', '.join(named) or kind} (model_type={kind}) is not implemented: {reason}"
    )


class OpenedModel:
    """All of a model but its weights. Whatever would be refused is refused before those are fetched."""

    def __init__(
        self,
        path: str,
        random_weights: bool = False,
        shape: Mapping[str, Any] | None = None,
        cls: type[Model] | None = None,
        implementation: str = "auto",
    ) -> None:
        """`cls` is for another process, which has not run the user's `register_model`."""
        if shape and "model_type" not in shape:
            shape = {key: value for key, value in shape.items() if value is not None}
            if shape and not random_weights:
                raise ValueError("a model's shape can be changed only with random_weights=true")
        if random_weights and shape:
            self.checkpoint = Checkpoint.of_shape(path, shape)
        else:
            self.checkpoint = Checkpoint(path, is_random=random_weights)
        foreign_formats.refuse_config(self.checkpoint)
        if cls:
            self.cls, config = cls, cls.configure(self.checkpoint)
        else:
            self.cls, config = _choose(self.checkpoint, implementation)
        self.tokenizer = Tokenizer(self.checkpoint, text_only=not self.sees_images)
        self.config = config.with_eos_of(self.tokenizer)

    @property
    def sees_images(self) -> bool:
        """Any other multimodal checkpoint serves text."""
        return self.checkpoint.config.get("model_type") in TOWERS and self.cls.implementation == "native"

    def weights(self, device: torch.device = CPU) -> Weights:
        """Random matrices are made on the device, which is many times faster than a CPU at it."""
        if self.checkpoint.is_random:
            return RandomWeights(device)
        files, block = self.checkpoint.weight_files(), foreign_formats.fp8_block(self.checkpoint)
        weights = Weights(files, nested=self.checkpoint.has_vision, fp8_block=block)
        foreign_formats.refuse_tensors(self.checkpoint.name, list(weights))
        return weights
