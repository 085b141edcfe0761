"""Puts the layers of a CLIP or SigLIP encoder on the CPU kernels."""

from functools import cache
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


def _packed(ops: CpuKernels, *stacked: nn.Linear) -> Matrix:
    return ops.pack(*(torch.cat([getattr(one, n).detach() for one in stacked]) for n in ("weight", "bias")))


def _norm(theirs: nn.LayerNorm) -> Norm:
    return Norm(theirs.weight.detach(), theirs.eps, theirs.bias.detach())
