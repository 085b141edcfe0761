"""Puts a CLIP or SigLIP encoder, and the products around it, on the CPU kernels."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sglang_repro.inputs.layer_cache import FullCache
from sglang_repro.runtime.kernels.batch import Batch, Segment
from sglang_repro.runtime.kernels.cpu import CpuKernels
from sglang_repro.runtime.kernels.operands import Gelu, Heads, Matrix, Norm, PagedCache
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.kernels.replay.program import Replay

ACTIVATIONS: dict[str, Gelu] = {"quick_gelu": "quick", "gelu_pytorch_tanh": "tanh", "gelu": "erf"}


def replace_layers(model: nn.Module, ops: CpuKernels) -> None:
    """Each stays an object of its class, since Transformers collects hidden states by that."""
    layers: list[Any] = [one for one in model.modules() if hasattr(one, "layer_norm1")]
    shared_pool = cache(lambda shape: torch.empty(shape, dtype=ops.dtype))
    for layer in layers:
        if layer.mlp.config.hidden_act in ACTIVATIONS:
            layer.forward = EncoderLayer(layer, ops, shared_pool)
            del layer.self_attn, layer.mlp
    # PyTorch may split the sums of these by the number of threads, which would change an image's bits.
    for part in model.modules():
        if isinstance(part, nn.Linear):
            part.forward = partial(_project, _packed(ops, part))  # type: ignore[method-assign]
            del part.weight
        elif isinstance(part, nn.Conv2d):
            part.forward = partial(_embed_patches, _packed(ops, part), part.stride[0])  # type: ignore[method-assign]


def _project(matrix: Matrix, x: Tensor) -> Tensor:
    return matrix.multiply(x.flatten(end_dim=-2)).view(*x.shape[:-1], -1)


def _embed_patches(matrix: Matrix, side: int, pixels: Tensor) -> Tensor:
    """From and to [tile, channel, y, x]. Patches do not overlap, so the convolution is one product."""
    patches = pixels.unfold(2, side, side).unfold(3, side, side).movedim(1, 3)
    return _project(matrix, patches.flatten(3)).movedim(3, 1)


class EncoderLayer:
    def __init__(self, theirs: Any, ops: CpuKernels, pool_of_shape: Any) -> None:
        attention, mlp = theirs.self_attn, theirs.mlp
        self._ops, self._pool_of_shape, self._replays = ops, pool_of_shape, dict[int, Replay]()
        self._heads = Heads(attention.num_heads, attention.num_heads, attention.head_dim)
        self._attention_norm, self._mlp_norm = _norm(theirs.layer_norm1), _norm(theirs.layer_norm2)
        self._qkv = _packed(ops, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out, self._up, self._down = (
            _packed(ops, one) for one in (attention.out_proj, mlp.fc1, mlp.fc2)
        )
        self._gelu = ACTIVATIONS[mlp.config.hidden_act]

    def equations(self, ops: Kernels, x: Tensor, cache: PagedCache) -> Tensor:
        q, k, v = ops.split_heads(ops.linear(ops.layer_norm(x, self._attention_norm), self._qkv), self._heads)
        x = x + ops.linear(ops.attention(q, k, v, cache), self._out)
        inner = ops.gelu(ops.linear(ops.layer_norm(x, self._mlp_norm), self._up), self._gelu)
        return x + ops.linear(inner, self._down)

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Tensor:
        """[tile, patch, width]. A mask is true for the patches that are not padding."""
        count, width = hidden_states.shape[1:]
        if count not in self._replays:
            kind = FullCache(self._heads.kv, self._heads.size)
            pool = self._pool_of_shape(kind.pool_shape(count))
            self._replays[count] = Replay(
                lambda ops, x, plan: self.equations(ops, x, PagedCache(pool, plan, kind.reach)),
                self._ops,
                width,
            )
        patches, tiles = np.arange(count, dtype=np.int32), []
        for number, tile in enumerate(hidden_states):
            seen = patches if attention_mask is None else patches[attention_mask[number, 0, 0].numpy()]
            tiles.append(
                self._replays[count](tile, self._ops.plan(_all_seeing(patches, seen)), torch.arange(count))
            )
        return torch.stack(tiles) if len(tiles) > 1 else tiles[0][None]


def _all_seeing(rows: np.ndarray, seen: np.ndarray) -> Batch:
    """Causal attention sees everything if each row claims the last position."""
    whole = np.array([Segment(0, len(rows), 0, 0, len(seen))], np.int32)
    last = np.full_like(rows, len(seen) - 1)
    return Batch(rows.astype(np.int64), last, rows, torch.from_numpy(seen), [0], whole)


def _packed(ops: CpuKernels, *stacked: nn.Linear | nn.Conv2d) -> Matrix:
    weight = torch.cat([one.weight.detach().flatten(1) for one in stacked])
    biases = [one.bias.detach() for one in stacked if one.bias is not None]
    return ops.pack(weight, torch.cat(biases) if biases else None)


def _norm(theirs: nn.LayerNorm) -> Norm:
    return Norm(theirs.weight.detach(), theirs.eps, theirs.bias.detach())
