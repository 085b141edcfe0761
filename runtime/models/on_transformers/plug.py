"""What Transformers' layers call in the place of their own attention, products and norms."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from sglang_repro.runtime.kernels.operands import Matrix, Norm, Scoring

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


class Plug:
    """The class takes a batch's rows for one sequence, in float32. Its n-th attention gets the n-th cache."""

    def connect(self, ops: Any, caches: Iterable[Any]) -> None:
        """For one pass, to kernels or to a tracer."""
        self._ops, self._caches = ops, iter(caches)

    def linear(self, matrix: Matrix, x: Tensor) -> Any:
        y = self._ops.linear(x.reshape(-1, x.shape[-1]), matrix)
        return y.float().view(*x.shape[:-1], matrix.outputs)

    def norm(self, kind: str, norm: Norm, x: Tensor) -> Any:
        return getattr(self._ops, kind)(x, norm).float()

    def attention(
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
    ) -> Any:
        """From [1, head, row, head size] to [1, row, head, head size]."""
        (_one, heads, rows, key_size), value_size = q.shape, v.shape[-1]
        scoring = Scoring(key_size**-0.5 if scaling is None else scaling, softcap, s_aux)
        if key_size != value_size:  # Zeros change no product.
            q, k, v = (F.pad(x, (0, max(key_size, value_size) - x.shape[-1])) for x in (q, k, v))
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        attended = self._ops.attention(q, k, v, next(self._caches), scoring).float().view(1, rows, heads, -1)
        return attended[..., :value_size].contiguous() if key_size > value_size else attended
