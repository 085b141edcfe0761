"""Lists what a forward pass does, by running it on meta tensors, which have a shape and no numbers.

Our operations, sums and scalings are listed by name. Any other PyTorch call is listed as it was made. What
would need a tensor's numbers or the size of the batch raises, since no one list could be right for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sglang_repro.inputs.devices import CPU
from sglang_repro.runtime.kernels.cpu import CpuKernels, SimdMatrix
from sglang_repro.runtime.kernels.operands import (
    PLAIN_SCORING,
    DeltaRule,
    Experts,
    Gate,
    Gelu,
    Heads,
    Matrix,
    Norm,
    PagedCache,
    RecurrentCache,
    Rope,
    Scoring,
)
from sglang_repro.runtime.kernels.reference import Kernels

Forward = Callable[[Kernels, Tensor, Any], Tensor]
"""Takes the kernels to run on, the rows' states, and the kernels' plan of the batch."""

META = torch.device("meta")
_ALIKE_IN_EVERY_BATCH = ("dtype", "dim", "ndim", "is_floating_point")


class Unrecordable(Exception):
    pass


@dataclass(frozen=True)
class Value:
    """A tensor that is made once, and never changed."""

    number: int
    row_shape: tuple[int, ...]
    """Empty unless it is float32, with a row for each of the batch's."""
    is_kept: bool = False
    """Whether it has only the wanted rows."""


class Step(NamedTuple):
    operation: str
    inputs: list[Value]
    outputs: list[Value]
    settings: tuple[Any, ...] = ()
    """For `torch`: the function and its arguments, with values in the place of tensors."""


class Recording(NamedTuple):
    states: Value
    positions: Value
    steps: list[Step]
    result: Value


def record(forward: Forward, ops: CpuKernels, width: int) -> Recording:
    """Records at two batch sizes, to catch random numbers, and sizes that equal the batch's by chance."""
    first, second = (_Recorder(rows).record(forward, ops, width) for rows in (3, 100_003))
    if first != second:
        raise Unrecordable("two passes did not do the same")
    return first._replace(steps=[step for step in first.steps if step.operation != "size"])


def substituted(nested: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a call's arguments, with all that is of this kind changed."""
    if isinstance(nested, kind):
        return change(nested)
    if isinstance(nested, dict):
        return {key: substituted(one, kind, change) for key, one in nested.items()}
    if isinstance(nested, slice):
        return slice(*substituted([nested.start, nested.stop, nested.step], kind, change))
    if isinstance(nested, list | tuple):
        return (list if isinstance(nested, list) else tuple)(substituted(one, kind, change) for one in nested)
    return nested


def found_in(nested: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    substituted(nested, kind, found.append)
    return found


def _row_count(x: Tensor) -> Tensor:
    return torch.tensor(len(x), device=CPU)


class _Recorder(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self._steps = rows, list[Step]()
        self._values: dict[Tensor, Value] = {}
        self._is_paused = False
        self._failure: Exception | None = None

    def record(self, forward: Forward, ops: CpuKernels, width: int) -> Recording:
        with torch.inference_mode(False):  # Only there do tensors count their changes in place.
            x = torch.empty(self._rows, width, device=META)
            plan = SimpleNamespace(positions=torch.empty(self._rows, dtype=torch.int32, device=META))
            given = self._name(x), self._name(plan.positions)
            with self:
                y = forward(_RecordingKernels(self, ops, plan), x, plan)
        if self._failure or not self.row_shape(y):  # The model may have caught the failure.
            raise self._failure or Unrecordable("the result is not a row of float32 for each token")
        return Recording(*given, self._steps, self._values[y])

    def row_shape(self, x: Any) -> tuple[int, ...]:
        """Empty for what the extension cannot take as an operand."""
        value = self._values.get(x) if isinstance(x, Tensor) else None
        return value.row_shape if value else ()

    def is_constant(self, *tensors: Tensor | None) -> bool:
        return not any(one in self._values for one in tensors)

    def add(self, operation: str, inputs: Sequence[Tensor], *row_shapes: Any, settings: Any = ()) -> Any:
        """Returns a tensor for each shape."""
        was_paused, self._is_paused = self._is_paused, True
        made = [torch.empty(self._rows, *shape, device=META) for shape in row_shapes]
        values = [self._values[one] for one in inputs]
        if operation == "torch":
            settings = (*settings, tuple(values), {})
        self._steps.append(Step(operation, values, list(map(self._name, made)), settings))
        self._is_paused = was_paused
        return made[0] if len(made) == 1 else tuple(made)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return function(*args, **kwargs or {})
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        try:
            return self._intercept(name, function, args, kwargs or {})
        except Exception as error:
            self._failure = error
            raise

    def _intercept(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if name in _ALIKE_IN_EVERY_BATCH or (name in ("shape", "size") and self.is_constant(args[0])):
            return function(*args, **kwargs)
        if name == "device":
            return CPU
        if name in ("shape", "size"):
            return self._size(*args, **kwargs)
        if len(args) == 2 and not kwargs and (shape := self.row_shape(args[0])):
            if name == "add" and self.row_shape(args[1]) == shape:
                return self.add("add", args, shape)
            if name in ("mul", "div") and isinstance(by := args[1], int | float):
                return self.add("scale", args[:1], shape, settings=(by if name == "mul" else 1 / by,))
        return self._call(name, function, args, kwargs)

    def _size(self, x: Tensor, dim: int | None = None) -> Any:
        """The count of rows is a tensor, which can shape another but cannot decide a branch.

        The other sizes are listed, so that the two recordings differ if one of them follows the batch.
        """
        sizes = [
            self._call("len", _row_count, (x,), {}) if (axis, size) == (0, self._rows) else size
            for axis, size in enumerate(x.shape)
            if dim is None or axis == dim % x.ndim
        ]
        self._steps.append(Step("size", [], [], (*(size for size in sizes if isinstance(size, int)),)))
        return tuple(sizes) if dim is None else sizes[0]

    def _call(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        def stand_in(one: Tensor | torch.device) -> Any:
            if isinstance(one, torch.device):
                return META
            return one if one in self._values and one.ndim == 0 else one.to(META)

        given, named = stand_ins = substituted((args, kwargs), Tensor | torch.device, stand_in)
        tensors = found_in(stand_ins, Tensor)
        versions = [one._version for one in tensors]
        with META:
            result = function(*given, **named)
        if versions != [one._version for one in tensors]:
            raise Unrecordable(f"{name} works in place")
        if not (made := found_in(result, Tensor)):
            raise Unrecordable(f"{name} reads a tensor into Python")
        if isinstance(result, Tensor) and result in self._values:  # Such as `float()` of a float32.
            return result
        call = substituted((args, kwargs), Tensor, lambda one: self._values.get(one, one))
        self._steps.append(
            Step("torch", found_in(call, Value), list(map(self._name, made)), (function, *call))
        )
        return result

    def _name(self, x: Tensor) -> Value:
        is_rows = x.dtype == torch.float32 and x.shape[:1] == (self._rows,)
        if x in self._values:
            raise Unrecordable("a call gave one tensor under two names")
        self._values[x] = Value(len(self._values), tuple(x.shape[1:]) if is_rows else ())
        return self._values[x]


class _RecordingKernels(Kernels):
    """Where the extension cannot take the operands, an operation's definition is recorded in its place."""

    def __init__(self, recorder: _Recorder, ops: CpuKernels, plan: Any) -> None:
        super().__init__(CPU, ops.dtype, ops.quantization)
        self.name, self.instructions = ops.name, ops.instructions
        self._add, self._shape, self._is_constant = recorder.add, recorder.row_shape, recorder.is_constant
        self._plan = plan

    def linear(self, x: Tensor, layer: Matrix) -> Any:
        shape = (*self._shape(x)[:-1], layer.outputs)
        if isinstance(layer, SimdMatrix) and len(self._shape(x)) == 1:
            return self._add("linear", [x], shape, settings=(layer,))
        if not self._shape(x):
            raise Unrecordable("a product is not of the batch's rows")
        return self._add("torch", [x], shape, settings=(layer.multiply,))

    def rms_norm(self, x: Tensor, norm: Norm) -> Any:
        return super().rms_norm(x, norm) if (y := self._norm(x, norm, False)) is None else y

    def layer_norm(self, x: Tensor, norm: Norm) -> Any:
        return super().layer_norm(x, norm) if (y := self._norm(x, norm, True)) is None else y

    def _norm(self, x: Tensor, norm: Norm, centres: bool) -> Any:
        if self._is_constant(norm.gain, norm.bias) and self._shape(x)[-1:] == norm.gain.shape:
            return self._add("norm", [x], self._shape(x), settings=(norm, centres))
        return None

    def silu_and_mul(self, gate_up: Tensor) -> Any:
        if len(shape := self._shape(gate_up)) != 1:
            return super().silu_and_mul(gate_up)
        return self._add("activation", [gate_up], (shape[0] // 2,), settings=("silu_and_mul",))

    def gelu(self, x: Tensor, form: Gelu = "tanh") -> Any:
        if not self._shape(x):
            return super().gelu(x, form)
        return self._add("activation", [x], self._shape(x), settings=(f"gelu_{form}",))

    def gated(self, x: Tensor, gates: Tensor, form: Gate = "sigmoid") -> Any:
        if not self._shape(x) or self._shape(gates) not in ((1,), flat := (prod(self._shape(x)),)):
            return super().gated(x, gates, form)
        activation = form if form in ("sigmoid", "silu") else f"gelu_{form}"
        return self._add("gated", [x, gates], flat, settings=(activation,))

    def split_heads(self, qkv: Tensor, heads: Heads) -> Any:
        if self._shape(qkv) != ((heads.query + 2 * heads.kv) * heads.size,):
            return super().split_heads(qkv, heads)
        return self._add(
            "split", [qkv], *((count, heads.size) for count in (heads.query, heads.kv, heads.kv))
        )

    def rope(self, q: Tensor, k: Tensor, rope: Rope, positions: Tensor) -> Any:
        are_heads = len(self._shape(q)) == len(self._shape(k)) == 2
        if not (are_heads and positions is self._plan.positions and self._is_constant(rope.frequencies)):
            return super().rope(q, k, rope, positions)
        return tuple(self._add("rope", [x], self._shape(x), settings=(rope,)) for x in (q, k))

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: PagedCache, scoring: Scoring = PLAIN_SCORING
    ) -> Any:
        self._require_rows(cache.plan, [q, k, v], 2, scoring.sinks)
        settings = cache.pool, cache.window, cache.places, scoring
        return self._add("attention", [q, k, v], (prod(self._shape(q)),), settings=settings)

    def causal_conv(self, x: Tensor, taps: Tensor, cache: RecurrentCache) -> Any:
        self._require_rows(cache.plan, [x], 1, taps)
        return self._add("causal_conv", [x], self._shape(x), settings=(taps, cache.states[0]))

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: RecurrentCache) -> Any:
        self._require_rows(cache.plan, [qkv, gates], 1, rule.rates, rule.biases)
        _, heads, _, size = cache.states[1].shape
        return self._add("delta_rule", [qkv, gates], (heads, size), settings=(*rule, cache.states[1]))

    def _require_rows(
        self, plan: Any, inputs: list[Tensor], dimensions: int, *weights: Tensor | None
    ) -> None:
        """What writes to a cache has no definition that could be recorded in its place."""
        are_rows = all(len(self._shape(x)) == dimensions for x in inputs)
        if plan is not self._plan or not are_rows or not self._is_constant(*weights):
            raise Unrecordable("an operation on a cache is not over the batch's rows, with fixed weights")

    def experts(self, x: Tensor, weights: Experts) -> Any:
        matrices = (weights.router, *weights.gate_up, *weights.down)
        if len(shape := self._shape(x)) != 1 or not all(isinstance(one, SimdMatrix) for one in matrices):
            return super().experts(x, weights)
        return self._add("experts", [x], shape, settings=(weights,))
