"""Restates a class's layers in our operations, where all that they do between those is of a usual kind.

Python would else take as long as the products in a decoding step. The layers run once, while each of our
operations answers with fresh random numbers. Whatever reaches the next one must then be found again from the
earlier answers: as a sum of their multiples, an activation, a split or RoPE. Anything else ends the trace.
"""

from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from itertools import permutations, product
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from sglang_repro.runtime.kernels.operands import Gate, Gelu, Heads, Matrix, Norm, PagedCache, Rope, Scoring
from sglang_repro.runtime.kernels.reference import Kernels

# Rows go from tiny to huge, and over all positions, so that a clamp or a rule for long texts shows.
ROWS = 11
MAGNITUDES = torch.logspace(-2, 4, ROWS)[:, None]
# A sum may take any of this many last values.
RECENT = 14


class Step(NamedTuple):
    """Value 0 is the embedding, and each step gives the next. An operation takes the kernels first."""

    operation: Callable[..., Tensor]
    inputs: tuple[int, ...]
    cache: int | None = None


class Trace:
    def __init__(self, steps: list[Step], result: int) -> None:
        self._steps, self._result = steps, result
        self._last_reader = {value: at for at, step in enumerate(steps, 1) for value in step.inputs}

    def forward(self, ops: Kernels, x: Tensor, caches: Sequence[PagedCache]) -> Tensor:
        values = {0: x}
        for at, (operation, inputs, cache) in enumerate(self._steps, 1):
            values[at] = operation(ops, *map(values.get, inputs), *([] if cache is None else [caches[cache]]))
            for spent in {one for one in inputs if self._last_reader[one] == at} - {self._result}:
                del values[spent]
        return values[self._result]


class Tracer:
    """Stands in for the kernels. `positions` and the class's tensors are on `device`; samples on the CPU."""

    def __init__(self, root: Any, context_length: int, device: torch.device) -> None:
        self._ropes = [Rope(one, 1.0) for name, one in root.named_buffers() if name.endswith("inv_freq")]
        self._device, self._generator = device, torch.Generator().manual_seed(0)
        self.positions = torch.linspace(0, context_length - 1, ROWS).long().to(device)
        self._steps: list[Step] = []
        self._samples: list[Tensor] = []
        self._open: list[int] = []
        """The values that no sum has taken in yet, which are thus independent of each other."""

    def embedding(self, width: int) -> Tensor:
        return self._fresh(None, width)

    def linear(self, x: Tensor, layer: Matrix) -> Tensor:
        return self._fresh(Step(_kernel("linear", layer), (self._find(x),)), layer.outputs)

    def _norm(self, kind: str, x: Tensor, norm: Norm) -> Tensor:
        axis = 1 if x.shape[1] == ROWS else -2  # Heads may come before the rows.
        rows = x.movedim(axis, 1)[0]
        step = Step(_kernel(kind, norm), (self._find(rows),))
        return self._fresh(step, *rows.shape[1:])[None].movedim(1, axis)

    rms_norm, layer_norm = partialmethod(_norm, "rms_norm"), partialmethod(_norm, "layer_norm")

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: int, scoring: Scoring) -> Tensor:
        heads, last = Heads(q.shape[1], *k.shape[1:]), len(self._steps)
        if self._samples[last].shape[1:] == ((heads.query + 2 * heads.kv) * heads.size,):
            self._open.remove(last)
            for part in range(3):
                self._open.append(self._derive(partial(_split, heads, part), last))
        for rope in (None, *(one for one in self._ropes if 2 * len(one.frequencies) <= heads.size)):
            unrotated = [rope.rotated(x, -self.positions) if rope else x for x in (q, k)]
            if all(self._terms(x) for x in unrotated):
                step = Step(partial(_attend, rope, scoring), tuple(map(self._find, (*unrotated, v))), cache)
                return self._fresh(step, q[0].numel())
        raise NotImplementedError("its queries and keys are not rotated in the usual way")

    def finish(self, states: Tensor) -> Trace:
        return Trace(result=self._find(states), steps=self._steps)

    def _fresh(self, step: Step | None, *shape: int) -> Tensor:
        sample = torch.randn(ROWS, torch.Size(shape).numel(), generator=self._generator) * MAGNITUDES
        self._steps += [step] if step else []
        self._samples.append(sample.view(ROWS, *shape))
        self._open.append(len(self._steps))
        return self._samples[-1].to(self._device, copy=True)  # The class may change it in place.

    def _derive(self, operation: Callable[..., Tensor], *inputs: int) -> int:
        self._steps.append(Step(operation, inputs))
        self._samples.append(operation(Kernels(), *(self._samples[one] for one in inputs)))
        return len(self._steps)

    def _find(self, x: Tensor) -> int:
        """The value that `x` is, with the steps that make it."""
        if not (terms := self._terms(x)):
            value = self._activated(x)
        elif list(terms.values()) == [1]:
            (value,) = terms
        else:
            value = self._derive(partial(_sum, tuple(terms.values())), *terms)
            self._open = [one for one in self._open if one not in terms] + [value]
        if (shape := self._samples[value].shape) == x.shape:
            return value
        if (len(shape), x.ndim) != (2, 3):
            raise NotImplementedError("it reshapes its heads")
        return self._derive(partial(_split, Heads(x.shape[1], 0, x.shape[2]), 0), value)

    def _terms(self, x: Tensor) -> dict[int, float]:
        """The factor of each value in the sum that `x` is; none if it is no such sum."""
        values = [one for one in self._open[-RECENT:] if self._samples[one].numel() == x.numel()]
        if not values or len(x) != ROWS:
            return {}
        *columns, wanted = map(_levelled, (*(self._samples[one] for one in values), x))
        factors = torch.linalg.lstsq(basis := torch.stack(columns, dim=1), wanted).solution
        factors = factors.where((factors - factors.round()).abs() > 1e-6, factors.round())
        terms = {value: factor for value, factor in zip(values, factors.tolist(), strict=True) if factor}
        return terms if _agree(basis @ factors, wanted) else {}

    def _activated(self, x: Tensor) -> int:
        pair, width = self._open[-2:], x[0].numel()
        gatings = product(get_args(Gate), permutations(pair, 2))
        for operation, inputs, input_width in (
            (_kernel("silu_and_mul"), pair[-1:], 2 * width),
            *((_kernel("gelu", form), pair[-1:], width) for form in get_args(Gelu)),
            *((_kernel("gated", form), both, width) for form, both in gatings),
        ):
            samples = [self._samples[one] for one in inputs]
            fit = all(one.shape == (len(x), input_width) for one in samples)
            if fit and _agree(_levelled(operation(Kernels(), *samples)), _levelled(x)):
                return self._derive(operation, *inputs)
        raise NotImplementedError(f"what it computes after {len(self._steps)} steps is of no usual kind")


def _levelled(x: Tensor) -> Tensor:
    return (x.cpu().flatten(1).double() / MAGNITUDES).flatten()


def _agree(found: Tensor, wanted: Tensor) -> bool:
    errors, sizes = (one.view(ROWS, -1).abs().amax(dim=1) for one in (found - wanted, wanted))
    return bool((errors <= 1e-5 * sizes).all())


def _kernel(name: str, *operands: object) -> Callable[..., Tensor]:
    return lambda ops, *values: getattr(ops, name)(*values, *operands)


def _sum(factors: tuple[float, ...], ops: Kernels, *values: Tensor) -> Tensor:
    first, *others = (x if factor == 1 else x * factor for factor, x in zip(factors, values, strict=True))
    return sum(others, start=first.float())


def _split(heads: Heads, part: int, ops: Kernels, x: Tensor) -> Tensor:
    return ops.split_heads(x, heads)[part]


def _attend(
    rope: Rope | None, scoring: Scoring, ops: Kernels, q: Tensor, k: Tensor, v: Tensor, cache: PagedCache
) -> Tensor:
    q, k = ops.rope(q, k, rope, cache.positions) if rope else (q, k)
    return ops.attention(q, k, v, cache, scoring)
