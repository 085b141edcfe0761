"""A language model's tensors by name: a checkpoint's, or random ones."""

import pickle
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# Where the checkpoints of vision models keep the language model.
NESTED = re.compile(r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?")


class Weights:
    """Hands out each tensor once, so that any which the model did not ask for can be refused."""

    def __init__(self, files: list[Path], *, nested: bool = False) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self.dtype, largest = torch.bfloat16, 0
        for file in files:
            for stored, tensor in mapped(file).items():
                if stored.startswith("mtp."):  # Layers that draft further tokens.
                    continue
                if stored.endswith("lm_head.weight"):
                    self._places["lm_head.weight"] = file, stored
                elif not nested or NESTED.match(stored):
                    self._places[NESTED.sub("model.", stored)] = file, stored
                if tensor.numel() > largest:
                    self.dtype, largest = tensor.dtype, tensor.numel()
        self.ignore("rotary_emb.inv_freq")  # Old checkpoints store what follows from the config.

    def __contains__(self, name: str) -> bool:
        return self._stored_as(name) in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def ignore(self, *endings: str) -> None:
        self._places = {name: place for name, place in self._places.items() if not name.endswith(endings)}

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        file, stored = self._places.pop(self._stored_as(name))
        # Mapped for each tensor, so that pages of the file do not stay resident beside the packed weights.
        tensor = mapped(file, stored)[stored]
        if tensor.shape != shape:
            raise ValueError(f"the tensor {name} is {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in _FLOAT_TYPES:
            raise ValueError(f"the tensor {name} is {tensor.dtype}, which is not implemented")
        return tensor

    def refuse_unused(self) -> None:
        for name in self._places:
            raise ValueError(f"the checkpoint has tensors that this model would ignore, such as {name}")

    def _stored_as(self, name: str) -> str:
        """A model that was saved without its head has no `model.` or `transformer.` before its names."""
        return name if name in self._places else name.partition(".")[2]


class RandomWeights(Weights):
    """For timing a shape whose weights are out of reach. The same on every run."""

    # Drawing billions of numbers takes minutes, so a tensor repeats a block. A prime keeps its rows apart.
    BLOCK = 1_000_003

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if len(shape) == 1 and name.endswith(".weight"):  # A norm's gain.
            return torch.ones(shape)
        count, generator = torch.Size(shape).numel(), torch.Generator().manual_seed(zlib.crc32(name.encode()))
        block = (torch.randn(min(count, self.BLOCK), generator=generator) * 0.02).to(self.dtype)
        return block.repeat(-(-count // len(block)))[:count].view(shape)


def mapped(file: Path, *only: str) -> dict[str, torch.Tensor]:
    """Nothing is read until it is used."""
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                return {name: tensors.get_tensor(name) for name in only or tensors.keys()}
        return dict(torch.load(file, "cpu", weights_only=True, mmap=True))
    except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        raise ValueError(f"cannot read {file}: {error}") from error
