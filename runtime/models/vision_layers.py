"""Puts the layers of a CLIP or SigLIP encoder on the CPU kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sglang_repro.runtime.kernels.batch import Batch, Segment
from sglang_repro.runtime.kernels.cpu import CpuKernels, EncoderLayer
from sglang_repro.runtime.kernels.operands import Linear, Norm

ACTIVATIONS = ("quick_gelu", "gelu_pytorch_tanh")


def replace_layers(model: nn.Module, ops: CpuKernels) -> None:
    """Each stays an object of its class, since Transformers collects hidden states by that."""
    layers: list[Any] = [one for one in model.modules() if hasattr(one, "layer_norm1")]
    for layer in layers:
        if layer.mlp.config.hidden_act in ACTIVATIONS:
            layer.forward = FusedForward(layer, ops)
            del layer.self_attn, layer.mlp


class FusedForward:
    def __init__(self, theirs: Any, ops: CpuKernels) -> None:
        attention, mlp = theirs.self_attn, theirs.mlp
        self._ops, self._heads, self._head_size = ops, attention.num_heads, attention.head_dim
        self._layer = EncoderLayer(
            _norm(theirs.layer_norm1),
            _packed(ops, attention.q_proj, attention.k_proj, attention.v_proj),
            _packed(ops, attention.out_proj),
            _norm(theirs.layer_norm2),
            _packed(ops, mlp.fc1),
            _packed(ops, mlp.fc2),
            has_quick_gelu=mlp.config.hidden_act == "quick_gelu",
        )

    def __call__(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Tensor:
        """[tile, patch, width]. A mask is true for the patches that are not padding."""
        ops, tiles = self._ops, hidden_states.clone(memory_format=torch.contiguous_format)
        patches = np.arange(tiles.shape[1], dtype=np.int32)
        pool = torch.empty(2, self._heads, len(patches), self._head_size, dtype=ops.dtype)
        for number, tile in enumerate(tiles):
            seen = patches if attention_mask is None else patches[attention_mask[number, 0, 0].numpy()]
            ops.add_encoder_layer(tile, self._layer, pool, ops.plan(_all_seeing(patches, seen)))
        return tiles


def _all_seeing(rows: np.ndarray, seen: np.ndarray) -> Batch:
    """Causal attention sees everything if each row claims the last position."""
    whole = np.array([Segment(0, len(rows), 0, 0, len(seen))], np.int32)
    last = np.full_like(rows, len(seen) - 1)
    return Batch(rows.astype(np.int64), last, rows, torch.from_numpy(seen), [0], whole, whole)


def _packed(ops: CpuKernels, *stacked: nn.Linear) -> Linear:
    return ops.pack(*(torch.cat([getattr(one, n).detach() for one in stacked]) for n in ("weight", "bias")))


def _norm(theirs: nn.LayerNorm) -> Norm:
    return Norm(theirs.weight.detach(), theirs.eps, theirs.bias.detach())
