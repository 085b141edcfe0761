"""Runs a class on a few tokens without its weights, to see what it hands to attention and what it calls."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AttentionMaskInterface,
    PreTrainedModel,
)
from transformers.masking_utils import eager_mask
from transformers.pytorch_utils import Conv1D

from sglang_repro.inputs.mixers import Attention
from sglang_repro.runtime.models.on_transformers.plug import SURVEYED, plug_in

ROWS = 5
# Tensors among attention's keywords that are honoured, or that change nothing.
_UNDERSTOOD = ("s_aux", "position_ids", "cache_position")


def generator_class(config: Any) -> Any:
    """Always one that is installed with Transformers, whatever code the checkpoint names."""
    for classes in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError("Transformers has no causal language model of this type")


def matrix_of(module: nn.Module) -> Tensor | None:
    """[outputs, inputs], if the module does nothing but multiply by that and add a bias."""
    if type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear":
        return module.get_parameter("weight")
    return module.get_parameter("weight").T if type(module) is Conv1D else None


def are_experts(module: nn.Module) -> bool:
    """Whether this is a mixture of experts that follows Transformers' `ExpertsInterface`."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def hollow(like: Tensor, value: float) -> nn.Parameter:
    """It has the shape, and takes no memory."""
    return nn.Parameter(torch.tensor(value).expand(like.shape), requires_grad=False)


class Survey:
    def __init__(self, config: Any) -> None:
        """Raises `ValueError` for what paged attention cannot do."""
        self.config, self.cls = config, generator_class(config)
        # Known without building it, which for RWKV would fetch a kernel from the Hub.
        if not hasattr(config.get_text_config(), "num_attention_heads"):
            raise ValueError("it has no attention")
        self.layers: list[Attention] = []
        """One for each time that the model attends."""
        self.called: dict[str, bool] = {}
        """The modules that text goes through, and whether each is given one row for each token."""
        self._outputs: dict[str, type] = {}
        root = self._without_weights()
        plug_in(root, SURVEYED, self._attend)
        self.unused = [name for name, one in root.named_modules() if isinstance(one, PreTrainedModel)][1:]
        """The inner models that text does not go through, such as a vision tower."""
        with torch.no_grad():
            logits = root(torch.ones(1, ROWS, dtype=torch.long), use_cache=False, return_dict=True).logits
        if not self.layers:
            raise ValueError(
                "its attention cannot be replaced: it is written out in the class, as one with ALiBi is"
            )
        self.vocabulary: int = logits.shape[-1]
        self.body = next(name for name in self.called if name in self.unused)
        """The module that has all but the head."""
        self.body_output = self._outputs[self.body]
        self.unused = [one for one in self.unused if not any(is_within(name, one) for name in self.called)]

    def takes_adapters(self, name: str) -> bool:
        """Only the body runs while the rows' adapters are known."""
        return self.called[name] and is_within(name, self.body)

    def _without_weights(self) -> Any:
        with torch.device("meta"):
            settings = {"attn_implementation": "eager", "dtype": torch.float32}
            root = self.cls._from_config(copy.deepcopy(self.config), **settings).eval()
        self.shapes = {name: one.shape for name, one in root.named_parameters()}
        for name, module in root.named_modules():
            for own, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, own, hollow(parameter, 0.0))
            for own, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, own, torch.zeros_like(buffer, device="cpu"))
            if (matrix := matrix_of(module)) is not None:
                module.forward = partial(_zeros, len(matrix))
            elif are_experts(module):
                module.forward = lambda hidden_states, *_, **__: hidden_states
            module.register_forward_pre_hook(partial(self._note_call, name))
            module.register_forward_hook(partial(self._note_output, name))
        return root

    def _note_output(self, name: str, module: nn.Module, arguments: object, output: object) -> None:
        self._outputs[name] = type(output)

    def _note_call(self, name: str, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if isinstance(module, nn.Conv1d):
            raise ValueError(f"it has state outside attention, in the convolution {name}")
        x = arguments[0] if arguments else None
        is_routed = "experts" in name.split(".")  # Without weights, all tokens go to the same ones.
        self.called[name] = isinstance(x, Tensor) and x.shape[:-1].numel() == ROWS and not is_routed

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **handed: Any) -> Tensor:
        for name, value in handed.items():
            if isinstance(value, Tensor) and name not in _UNDERSTOOD:
                raise ValueError(f"it hands `{name}` to attention")
        is_slice = getattr(attention_mask, "_base", None) is not None
        mask = attention_mask._base if is_slice else attention_mask
        if not hasattr(mask, "window"):
            raise ValueError("it gives attention a mask or a bias of its own, such as ALiBi")
        if (mask == 0).triu(1).any():
            raise ValueError("its attention is not causal")
        if any(x.shape[0] != 1 or x.shape[2] != ROWS for x in (q, k, v)) or k.shape[1] != v.shape[1]:
            raise ValueError("its attention does not have one query, key and value for each token")
        heads, size = q.shape[1], max(k.shape[3], v.shape[3])
        self.layers.append(Attention(heads, size, kv_heads=k.shape[1], window=mask.window))
        return v.new_zeros(1, ROWS, heads, v.shape[3])


def is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def _zeros(outputs: int, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], outputs)


def _marked_mask(*, local_size: int | None = None, use_vmap: bool = False, **settings: Any) -> Tensor | None:
    """The window is read from the mask, as eager attention reads it. A mask that the model changes, or to
    which it adds a rule of its own, comes without the mark.
    """
    settings |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Tensor = eager_mask(use_vmap=use_vmap, **settings)
    if not use_vmap:
        vars(mask)["window"] = local_size
    return mask


AttentionMaskInterface.register(SURVEYED, _marked_mask)
