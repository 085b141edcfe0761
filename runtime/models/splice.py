"""Moves cached KV to another place in a text, for a join that splices."""

import torch
from torch import Tensor

from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.models.model import Model


def can_move_kv(cls: type[Model]) -> bool:
    """Only where a position enters by nothing but RoPE, in every layer alike."""
    return (cls.embed, cls.attention) == (Llama.embed, Llama.attention)


def move_kv(model: Model, pool: list[Tensor], source: Tensor, target: Tensor, shift: int) -> None:
    """Rotations add up, so a key moves `shift` positions on by being rotated once more. Values stay."""
    rope, shifts = model.rope._replace(gain=1.0), source.new_full([1], shift)
    for layer in pool:
        keys, values = layer[:, :, source].float()
        layer[:, :, target] = torch.stack([rope.rotated(keys, shifts), values]).to(layer)
