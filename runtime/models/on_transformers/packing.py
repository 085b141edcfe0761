"""Moves a class's matrices, embeddings and usual small modules onto our kernels.

All else stays Transformers' own code, in float32.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sglang_repro.runtime.kernels.operands import Matrix, Norm, Table
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.models.loader import Loader, Projection
from sglang_repro.runtime.models.on_transformers.survey import (
    Survey,
    are_experts,
    hollow,
    matrix_of,
)

_GATED_MLP = ("gate_proj", "up_proj", "down_proj")


class Packer:
    def __init__(self, load: Loader, survey: Survey, root: Any) -> None:
        self._load, self._ops, self._called, self._root = load, load.ops, survey.called, root
        self._modules = {name: module for name, module in root.named_modules() if name in survey.called}

    def pack(self) -> None:
        head = self._root.get_output_embeddings()
        tied = {} if head is None else {head.weight: head}
        for name, module in self._modules.items():
            if isinstance(module, nn.Embedding) and len(module.weight) >= self._load.config.vocabulary:
                self._embedding(module, tied.pop(module.weight, None))
            elif "forward" in vars(module):
                continue  # It has been packed with another.
            elif matrix_of(module) is not None:
                module.forward = partial(_multiply, self._ops, self._matrix(name, module is head))
            elif are_experts(module):
                module.forward = _PackedExperts(module, self._load.unadapted)
            elif norm := _as_rms_norm(module, self._ops.device):
                module.forward = partial(_normalise, self._ops, norm)
            elif self._is_gated_mlp(name):
                *gate_up, down = (self._take(f"{name}.{part}") for part in _GATED_MLP)
                matrices = self._load.stacked(gate_up, gated=True), self._load.stacked([down])
                module.forward = partial(_gated_mlp, self._ops, *matrices)
        for tensor in (*self._root.parameters(), *self._root.buffers()):
            _move(tensor, self._ops.device)

    def _matrix(self, name: str, is_head: bool) -> Matrix:
        load, projection = self._load, self._take(name)
        if is_head or len(projection.rows) == load.config.experts:
            return load.sensitive(projection)
        return (load if self._called[name] else load.unadapted).stacked([projection])

    def _take(self, name: str) -> Projection:
        module = self._modules[name]
        matrix = matrix_of(module)
        assert matrix is not None
        _empty(module, "weight")
        return Projection(name, matrix, module.bias, torch.arange(len(matrix)))

    def _embedding(self, module: Any, tied_head: Any) -> None:
        module.table = table = self._ops.pack_table(module.weight)
        # A subclass that scales its rows then finds ours as its `super()`.
        own = () if type(module) is nn.Embedding else (type(module),)
        module.__class__ = type(type(module).__name__, (*own, _PackedEmbedding), {})
        _empty(module, "weight")
        if tied_head is not None and tied_head.bias is None:
            matrix = self._ops.pack(table, sensitive=True) if isinstance(table, Tensor) else table
            tied_head.forward = partial(_multiply, self._ops, matrix)
            _empty(tied_head, "weight")

    def _is_gated_mlp(self, name: str) -> bool:
        """By what it computes once its matrices are swapped for simple functions, which then stay unused."""
        module, names = self._modules[name], [f"{name}.{part}" for part in _GATED_MLP]
        if not all(self._called.get(one) and matrix_of(self._modules[one]) is not None for one in names):
            return False
        parts, x = [self._modules[one] for one in names], torch.linspace(-7, 7, 64).sinh().view(1, 2, 32)
        for part, stand_in in zip(parts, (torch.clone, torch.fliplr, torch.neg), strict=True):
            part.forward = stand_in
        if not (is_usual := _computes(module, x, -F.silu(x) * x.fliplr())):
            for part in parts:
                del part.forward
        return is_usual


def _computes(module: nn.Module, x: Tensor, expected: Tensor) -> bool:
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    try:
        return torch.allclose(module(x), expected, rtol=1e-5, atol=1e-6)
    except (RuntimeError, TypeError, ValueError):  # It takes or gives something else.
        return False


def _as_rms_norm(module: Any, device: torch.device) -> Norm | None:
    """Its weight is the gain, or as in Gemma 1 less than that."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = {name: one.shape for name, one in module.named_parameters()}
    if (
        not isinstance(epsilon, float)
        or list(shapes) != ["weight"]
        or shapes["weight"][:-1]
        or len(module.weight) < 2
    ):
        return None
    module.float()
    x = torch.linspace(-1, 3, 2 * len(module.weight)).view(1, 2, -1) * epsilon**0.5
    for gain in (module.weight.data, module.weight.data + 1):
        if _computes(module, x, Kernels().rms_norm(x, Norm(gain, epsilon))):
            return Norm(gain.to(device, copy=True), epsilon)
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


def _multiply(ops: Kernels, matrix: Matrix, x: Tensor) -> Tensor:
    return ops.linear(x.reshape(-1, x.shape[-1]), matrix).float().view(*x.shape[:-1], matrix.outputs)


def _normalise(ops: Kernels, norm: Norm, x: Tensor) -> Tensor:
    return ops.rms_norm(x, norm).float()


def _gated_mlp(ops: Kernels, gate_up: Matrix, down: Matrix, x: Tensor) -> Tensor:
    inner = ops.silu_and_mul(ops.linear(x.flatten(0, -2), gate_up))
    return ops.linear(inner, down).float().view(*x.shape[:-1], down.outputs)


class _PackedEmbedding(nn.Embedding):
    table: Table

    def forward(self, input: Tensor) -> Tensor:
        return self.table[input.flatten()].float().view(*input.shape, self.embedding_dim)


class _PackedExperts:
    """Each expert's two products on our kernels, around the module's own activation."""

    def __init__(self, module: Any, load: Loader) -> None:
        def matrices(name: str) -> list[Matrix]:
            stored, biases = (
                getattr(module, name),
                getattr(module, f"{name}_bias") if module.has_bias else None,
            )
            _empty(module, name)
            return [
                load.stacked(
                    [Projection(name, one, None if biases is None else biases[at], torch.arange(len(one)))]
                )
                for at, one in enumerate(stored.mT if module.is_transposed else stored)
            ]

        self._up, self._down = (
            matrices("gate_up_proj" if module.has_gate else "up_proj"),
            matrices("down_proj"),
        )
        self._activate: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
        self._norm = module._apply_post_expert_norm if module.has_post_expert_norm else lambda x, _: x
        self._multiply = partial(_multiply, load.ops)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, choices = top_k_index.flatten().sort()
        numbers, counts = (one.tolist() for one in experts.unique_consecutive(return_counts=True))

        def products(x: Tensor, matrices: list[Matrix]) -> Tensor:
            each = zip(numbers, x.split(counts), strict=True)
            return torch.cat([self._multiply(matrices[number], own) for number, own in each])

        inner = self._activate(products(hidden_states[choices // top_k_index.shape[1]], self._up))
        outputs = self._norm(products(inner, self._down), experts)[choices.argsort()]
        return (outputs.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(dim=1)
