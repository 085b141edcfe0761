"""Moves a class's matrices, embeddings and norms onto our kernels.

All else stays Transformers' own code, in float32.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import signature
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from sglang_repro.runtime.kernels.operands import Matrix, Norm, Table
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.models.loader import Loader, Projection
from sglang_repro.runtime.models.on_transformers.plug import Plug
from sglang_repro.runtime.models.on_transformers.survey import Survey, are_experts, hollow, matrix_of


class Packer:
    def __init__(self, load: Loader, survey: Survey, root: Any, plug: Plug) -> None:
        self._load, self._ops, self._survey, self._root, self._plug = load, load.ops, survey, root, plug
        self._modules = {name: module for name, module in root.named_modules() if name in survey.called}

    def pack(self) -> None:
        head = self._root.get_output_embeddings()
        is_plain = head is not None and matrix_of(head) is not None and head.bias is None
        tied = {head.weight: head} if is_plain else {}
        for name, module in self._modules.items():
            if isinstance(module, nn.Embedding) and len(module.weight) >= self._load.config.vocabulary:
                self._embedding(module, tied.pop(module.weight, None))
            elif (matrix := matrix_of(module)) is not None and "forward" not in vars(module):
                module.forward = partial(self._plug.linear, self._matrix(name, matrix, module is head))
            elif are_experts(module):
                module.forward = _PackedExperts(module, self._load.unadapted, self._plug)
            elif found := _as_norm(module, self._ops.device):
                module.forward = partial(self._plug.norm, *found)
        for tensor in (*self._root.parameters(), *self._root.buffers()):
            _move(tensor, self._ops.device)

    def _matrix(self, name: str, matrix: Tensor, is_head: bool) -> Matrix:
        load, module = self._load, self._modules[name]
        projection = Projection.whole(name, matrix, module.bias)
        _empty(module, "weight")
        if is_head or len(matrix) == load.config.experts:
            return load.sensitive(projection)
        return (load if self._survey.takes_adapters(name) else load.unadapted).stacked([projection])

    def _embedding(self, module: Any, tied_head: Any) -> None:
        module.table = table = self._ops.pack_table(module.weight)
        # A subclass that scales its rows then finds ours as its `super()`.
        own = () if type(module) is nn.Embedding else (type(module),)
        module.__class__ = type(type(module).__name__, (*own, _PackedEmbedding), {})
        _empty(module, "weight")
        if tied_head is not None:
            matrix = self._ops.pack(table, sensitive=True) if isinstance(table, Tensor) else table
            tied_head.forward = partial(self._plug.linear, matrix)
            _empty(tied_head, "weight")


def _as_norm(module: Any, device: torch.device) -> tuple[str, Norm] | None:
    """Recognises a norm by its output, since each family has its own class. Gemma adds 1 to the weight."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    is_plain = isinstance(weight, Tensor) and weight.ndim == 1 and isinstance(bias, Tensor | None)
    if not (is_plain and isinstance(epsilon, float)) or len(signature(module.forward).parameters) > 1:
        return None
    for parameter in module.parameters():
        _move(parameter, device)
    x = torch.linspace(-1, 3, 2 * len(module.weight), device=device).view(1, 2, -1) * epsilon**0.5
    for kind, gain in product(("rms_norm", "layer_norm"), (module.weight.data, module.weight + 1)):
        norm = Norm(gain, epsilon, bias)
        with suppress(RuntimeError):  # It takes another shape.
            if len(gain) > 1 and torch.allclose(module(x), getattr(Kernels(), kind)(x, norm), atol=1e-6):
                return kind, norm
    return None


def _empty(module: nn.Module, name: str) -> None:
    """Code that reads a packed weight's numbers by itself gets NaN, which the check at load finds."""
    setattr(module, name, hollow(module.get_parameter(name), torch.nan))


def _move(tensor: Tensor, device: torch.device) -> None:
    """A copy, so that nothing holds on to the file."""
    if tensor.ndim and not any(tensor.stride()):
        tensor.data = tensor.data.as_strided((), ()).to(device).expand(tensor.shape)
    else:
        tensor.data = tensor.to(device, torch.float32 if tensor.is_floating_point() else None, copy=True)


class _PackedEmbedding(nn.Embedding):
    table: Table

    def forward(self, input: Tensor) -> Tensor:
        return self.table[input.flatten()].float().view(*input.shape, self.embedding_dim)


class _PackedExperts:
    """Each expert's two products on our kernels, around the module's own activation."""

    def __init__(self, module: Any, load: Loader, plug: Plug) -> None:
        def matrices(name: str) -> list[Matrix]:
            stored = getattr(module, name).mT if module.is_transposed else getattr(module, name)
            biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(stored)
            _empty(module, name)
            return [load.stacked([Projection.whole(name, *own)]) for own in zip(stored, biases, strict=True)]

        self._up = matrices("gate_up_proj" if module.has_gate else "up_proj")
        self._down = matrices("down_proj")
        self._activate: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
        self._norm = module._apply_post_expert_norm if module.has_post_expert_norm else lambda x, _: x
        self._multiply = plug.linear

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, choices = top_k_index.flatten().sort()
        numbers, counts = (one.tolist() for one in experts.unique_consecutive(return_counts=True))

        def products(x: Tensor, matrices: list[Matrix]) -> Tensor:
            each = zip(numbers, x.split(counts), strict=True)
            return torch.cat([self._multiply(matrices[number], own) for number, own in each])

        inner = self._activate(products(hidden_states[choices // top_k_index.shape[1]], self._up))
        outputs: Tensor = self._norm(products(inner, self._down), experts)[choices.argsort()]
        return (outputs.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(dim=1)
