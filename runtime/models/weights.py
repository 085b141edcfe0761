"""A language model's tensors, by their names in a plain Llama checkpoint."""

import re
import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# Where the checkpoints of vision models keep the language model.
_NESTED = re.compile(r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?")

Part = tuple[slice, ...]


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int, part: Part = ()) -> torch.Tensor:
        """`shape` is the whole tensor's. Only `part` of it is kept."""

    def refuse_unused(self) -> None: ...


class StoredWeights:
    """Hands out each tensor once, so that any which the model did not ask for can be refused."""

    def __init__(self, files: list[Path], *, nested: bool) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    stored_names = list(tensors.keys())
            except SafetensorError as error:
                raise ValueError(f"cannot read {file}: {error}") from error
            for stored in stored_names:
                if stored.endswith("lm_head.weight"):
                    self._places["lm_head.weight"] = file, stored
                elif not nested or _NESTED.match(stored):
                    self._places[_NESTED.sub("model.", stored)] = file, stored

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def take(self, name: str, *shape: int, part: Part = ()) -> torch.Tensor:
        if name not in self._places:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        file, stored = self._places.pop(name)
        # Opened for each tensor, so that pages of the file do not stay resident beside the packed weights.
        with safe_open(file, "pt") as tensors:
            whole = tensors.get_slice(stored)
            if (found := tuple(whole.get_shape())) != shape:
                raise ValueError(f"the tensor {name} is {found}, but config.json implies {shape}")
            tensor: torch.Tensor = whole[part or slice(None)].clone(memory_format=torch.contiguous_format)
        if tensor.dtype not in _FLOAT_TYPES:
            raise ValueError(f"the tensor {name} is {tensor.dtype}, which is not implemented")
        return tensor

    def refuse_unused(self) -> None:
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        if unused := [name for name in self._places if not name.endswith("rotary_emb.inv_freq")]:
            raise ValueError(f"the checkpoint has tensors that this model would ignore, such as {unused[0]}")


class RandomWeights:
    """For timing a shape whose weights are out of reach. The same on every run."""

    # Drawing billions of numbers takes minutes, so a tensor repeats a block. A prime keeps its rows apart.
    BLOCK = 1_000_003

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int, part: Part = ()) -> torch.Tensor:
        if "norm" in name:
            return torch.ones(shape)
        count, generator = torch.Size(shape).numel(), torch.Generator().manual_seed(zlib.crc32(name.encode()))
        block = (torch.randn(min(count, self.BLOCK), generator=generator) * 0.02).bfloat16()
        return block.repeat(-(-count // len(block)))[:count].view(shape)[part]

    def refuse_unused(self) -> None:
        pass
