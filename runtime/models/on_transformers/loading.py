"""Gives a class its weights, in the types in which they are stored."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.on_transformers.survey import Survey, is_within
from sglang_repro.runtime.models.weights import RandomWeights, Reader, quiet_transformers


@dataclass
class _AsStored:
    """Transformers slices each tensor and converts it to the model's type. This one stays in its file."""

    read: Reader
    widest: torch.dtype

    def __getitem__(self, _: object) -> "_AsStored":
        return self

    def to(self, **_: object) -> Tensor:
        tensor = self.read().cpu()  # Random ones may be made on the GPU.
        return tensor.to(self.widest) if tensor.dtype == torch.float32 and tensor.ndim > 1 else tensor


def load_as_stored(load: Loader, survey: Survey) -> Any:
    """By Transformers' loader, which knows how each family's files differ from its class."""
    weights, is_random = load.weights, isinstance(load.weights, RandomWeights)
    made_up = {name: partial(weights.take, name, *shape) for name, shape in survey.shapes.items()}
    readers = made_up if is_random else weights.stored
    with quiet_transformers():  # What it would report is refused below.
        root, report = survey.cls.from_pretrained(
            None,
            config=survey.config,
            state_dict={name: _AsStored(read, load.ops.dtype) for name, read in readers.items()},
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,  # They are code from the Hub.
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    for name, stored, implied in sorted(report["mismatched_keys"]):
        raise ValueError(f"the tensor {name} is {tuple(stored)}, but config.json implies {tuple(implied)}")
    for name in sorted(() if is_random else report["missing_keys"]):
        if not any(is_within(name, unused) for unused in survey.unused):
            raise ValueError(f"the checkpoint lacks the tensor {name}")
    for name in sorted(report["unexpected_keys"]):
        if not name.endswith(".masked_bias"):  # Old files hold this constant of the causal mask.
            raise ValueError(f"the checkpoint has tensors that this model would ignore, such as {name}")
    for name in reversed(survey.unused):
        root.set_submodule(name, nn.Module())
    return root.requires_grad_(False)
