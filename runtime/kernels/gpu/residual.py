"""Puts off a residual sum, so that the norm which nearly always follows can do it in the same launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class PendingSum(Tensor):
    """Any other use of it adds the terms first."""

    result: Tensor
    terms: tuple[Tensor, Tensor] | None

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> "PendingSum":
        pending = (result := torch.empty_like(x)).as_subclass(cls)
        pending.result, pending.terms = result, (x, y)
        return pending

    def added(self) -> Tensor:
        if self.terms:
            torch.add(*self.terms, out=self.result)
            self.terms = None
        return self.result

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(cls, cls.added, (arguments, keywords or {}))
        return function(*arguments, **keywords)
