"""Moves cached KV to another place in a text, for a join that splices."""

import torch
from torch import Tensor

from sglang_repro.runtime.kernels.operands import LayerPool, PagedCache, layer_cache
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.models.model import Model


def can_move_kv(cls: type[Model]) -> bool:
    """Only where a position enters by nothing but RoPE, in every layer alike."""
    return (cls.embed, cls.attention) == (Llama.embed, Llama.attention)


def move_kv(model: Model, pool: list[LayerPool], source: Tensor, target: Tensor, shift: int) -> None:
    """Rotations add up, so a key moves `shift` positions on by being rotated once more. Values stay."""
    rope, shifts = model.rope._replace(gain=1.0), source.new_full([1], shift)
    layers = [layer_cache(own, None, 0) for own in pool]
    # All are read first: one layer's target may lie where another's source has just been freed.
    copies = [layer.pool[:, :, _placed(layer, source)] for layer in layers]
    for layer, (keys, values) in zip(layers, copies, strict=True):
        moved = torch.stack([rope.rotated(keys.float(), shifts), values.float()])
        layer.pool[:, :, _placed(layer, target)] = moved.to(layer.pool)


def _placed(layer: PagedCache, slots: Tensor) -> Tensor:
    return slots if layer.places is None else layer.places[slots]
