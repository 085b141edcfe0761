"""Our attention, as one of the implementations that Transformers' layers can choose."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from sglang_repro.runtime.kernels.operands import PagedCache, Scoring
from sglang_repro.runtime.kernels.reference import Kernels

# Transformers makes no mask for the first, since it has no way to. The second is the survey's.
PAGED, SURVEYED = "sglang_repro", "sglang_repro_survey"


def _hand_over(layer: Any, *arguments: Any, **named: Any) -> tuple[Tensor, None]:
    return layer.plugged_attention(*arguments, **named), None


AttentionInterface.register(PAGED, _hand_over)
AttentionInterface.register(SURVEYED, _hand_over)


def plug_in(root: nn.Module, implementation: str, attend: Callable[..., Tensor]) -> None:
    """The function goes on the modules, since Transformers' table is shared by all engines of a process."""
    for module in root.modules():
        vars(module)["plugged_attention"] = attend
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = implementation


class PagedAttention:
    """The model takes a batch's rows for one sequence. Its n-th call in a pass gets the n-th cache."""

    def __init__(self) -> None:
        self._ops: Kernels
        self._caches: Iterator[PagedCache]

    def begin(self, ops: Kernels, caches: Iterable[PagedCache]) -> None:
        self._ops, self._caches = ops, iter(caches)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: None = None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """From [1, head, row, head size] to [1, row, head, head size]."""
        (_one, heads, rows, key_size), value_size = q.shape, v.shape[-1]
        scoring = Scoring(key_size**-0.5 if scaling is None else scaling, softcap, s_aux)
        if key_size != value_size:  # Zeros change no product.
            q, k, v = (F.pad(x, (0, max(key_size, value_size) - x.shape[-1])) for x in (q, k, v))
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        attended = self._ops.attention(q, k, v, next(self._caches), scoring).float().view(1, rows, heads, -1)
        return attended[..., :value_size].contiguous() if key_size > value_size else attended
