"""A language model's tensors by name: a checkpoint's, or random ones."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from zipfile import is_zipfile

import torch
import transformers
from safetensors import safe_open

from sglang_repro.runtime.models.scaled_formats import FP8_TYPES, UNUSED_SCALES, widen_fp8, widen_mxfp4

Reader = Callable[[], torch.Tensor]

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# Where the checkpoints of vision models keep the language model.
NESTED = re.compile(r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?")


class Weights:
    """Hands out each tensor once, so that any which the model did not ask for can be refused.

    A matrix in fp8 or mxfp4 comes out widened, under one name, with its scales multiplied in.
    """

    def __init__(self, files: list[Path], *, nested: bool = False, fp8_block: Sequence[int] = ()) -> None:
        self.stored: dict[str, Reader] = {}
        """All of them, by the names that the files give them."""
        self.dtype, largest, in_fp8 = torch.bfloat16, 0, []
        for file in files:
            is_mapped = file.suffix == ".safetensors" or is_zipfile(file)
            for name, tensor in mapped(file).items():
                self.stored[name] = partial(_read, file, name) if is_mapped else tensor.detach
                in_fp8 += [name] if tensor.dtype in FP8_TYPES else []
                if tensor.numel() > largest and tensor.dtype in _FLOAT_TYPES:
                    self.dtype, largest = tensor.dtype, tensor.numel()
        self._join_scales(in_fp8, fp8_block)
        self._readers: dict[str, Reader] = {}
        for name, read in self.stored.items():
            if NESTED.sub("", name).removeprefix("model.") == "lm_head.weight":
                self._readers["lm_head.weight"] = read
            elif NESTED.match(name) or not (nested or name.startswith("mtp.")):  # Those draft further tokens.
                self._readers[NESTED.sub("model.", name)] = read
        self.ignore("rotary_emb.inv_freq")  # Old checkpoints store what follows from the config.

    def _join_scales(self, in_fp8: list[str], block: Sequence[int]) -> None:
        stored = self.stored

        def join(name: str, widen: Callable[..., torch.Tensor], *parts: str) -> None:
            readers = [stored.pop(part) for part in parts]
            stored[name] = lambda: widen(name, *(read() for read in readers))

        for name in list(stored):
            if name.endswith(UNUSED_SCALES) and in_fp8:
                del stored[name]
            elif name.endswith("_blocks") and (scales := name.removesuffix("blocks") + "scales") in stored:
                join(name.removesuffix("_blocks"), widen_mxfp4, name, scales)
        for name in filter(stored.__contains__, in_fp8):
            if found := [one for one in (f"{name}_scale_inv", f"{name}_scale") if one in stored]:
                join(name, partial(widen_fp8, block=block), name, found[0])
                self.dtype = torch.float32
            elif "scale" not in name:  # NVFP4's scales are fp8 themselves, and it is refused by its name.
                raise ValueError(f"the checkpoint lacks the scales of its fp8 tensor {name}")

    def __contains__(self, name: str) -> bool:
        return self._stored_as(name) in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def ignore(self, *endings: str) -> None:
        self._readers = {name: read for name, read in self._readers.items() if not name.endswith(endings)}

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        tensor = self._readers.pop(self._stored_as(name))()
        if tensor.shape != shape:
            raise ValueError(f"the tensor {name} is {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in _FLOAT_TYPES:
            raise ValueError(f"the tensor {name} is {tensor.dtype}, which is not implemented")
        return tensor

    def refuse_unused(self) -> None:
        for name in self._readers:
            raise ValueError(f"the checkpoint has tensors that this model would ignore, such as {name}")

    def _stored_as(self, name: str) -> str:
        """A model that was saved without its head has no `model.` or `transformer.` before its names."""
        return name if name in self._readers else name.partition(".")[2]


class RandomWeights(Weights):
    """For timing a shape whose weights are out of reach. The same on every run."""

    # Drawing billions of numbers takes minutes, so a tensor repeats a block. A prime keeps its rows apart.
    BLOCK = 1_000_003

    def __init__(self, device: torch.device) -> None:
        super().__init__([])
        self._device = device

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if len(shape) == 1 and name.endswith(".weight"):  # A norm's gain.
            return torch.ones(shape)
        count, generator = torch.Size(shape).numel(), torch.Generator().manual_seed(zlib.crc32(name.encode()))
        block = (torch.randn(min(count, self.BLOCK), generator=generator) * 0.02).to(self.dtype)
        block = block.to(self._device) if len(shape) > 1 else block
        return block.repeat(-(-count // len(block)))[:count].view(shape)


def _read(file: Path, name: str) -> torch.Tensor:
    """Mapped for each tensor, so that pages of the file do not stay resident beside the packed weights."""
    return mapped(file, name)[name]


def mapped(file: Path, *only: str) -> dict[str, torch.Tensor]:
    """Nothing is read until it is used, unless the file is in the format that torch wrote before 1.6."""
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                return {name: tensors.get_tensor(name) for name in only or tensors.keys()}
        pickled = torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file))
        return {name: pickled[name].detach() for name in only or pickled}
    except Exception as error:  # A damaged pickle may raise anything.
        raise ValueError(f"cannot read {file}: {type(error).__name__}: {error}") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
