"""Turns recorded steps into fewer instructions, each of which is one pass over memory.

A norm, RoPE, a scale or a split is done by whichever kernel reads its result. An activation, a scale or a sum
is done by the product that writes its input, if nothing else reads that.
"""

from collections import Counter
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from sglang_repro.runtime.kernels.operands import Norm, Rope
from sglang_repro.runtime.kernels.replay.recording import Step, Value

_ON_ALL_ROWS = ("attention", "causal_conv", "delta_rule", "rope", "torch")


def width_of(value: Value) -> int:
    return prod(value.row_shape)


@dataclass(frozen=True)
class Operand:
    """Some columns of a value, in pieces of `size`. Each piece is normalised, then rotated, then scaled."""

    value: Value
    offset: int
    width: int
    size: int
    norm: tuple[Norm, bool] | None = None
    """The norm, and whether it subtracts the mean."""
    rope: Rope | None = None
    scale: float = 1

    @classmethod
    def of(cls, value: Value) -> "Operand":
        return cls(value, 0, width_of(value), (value.row_shape or (1,))[-1])

    @property
    def is_unchanged(self) -> bool:
        return not self.norm and not self.rope and self.scale == 1


@dataclass(frozen=True)
class Instruction:
    """output = added + scale * activation(kernel(operands)), where the kernel is `map` or `product`."""

    kernel: str
    operands: list[Operand]
    outputs: list[Value]
    settings: tuple[Any, ...] = ()
    activation: str = "none"
    scale: float = 1
    added: Value | None = None

    @property
    def inputs(self) -> list[Value]:
        return [one.value for one in self.operands] + ([self.added] if self.added else [])


def keep_wanted_rows(steps: list[Step], result: Value) -> tuple[list[Step], Value]:
    """After the last step that needs the whole batch, only the rows whose logits are wanted go on."""
    whole = [at for at, step in enumerate(steps, 1) if step.operation in _ON_ALL_ROWS]
    earlier, later = steps[: max(whole, default=0)], steps[max(whole, default=0) :]
    if earlier and (last := earlier[-1]).operation == "attention":
        earlier[-1] = last._replace(settings=(*last.settings, True))

    def kept(values: list[Value]) -> list[Value]:
        return [replace(value, is_kept=True) for value in values]

    made = {value for step in later for value in step.outputs}
    read = dict.fromkeys([*(value for step in later for value in step.inputs), result])
    earlier += [Step("keep", [value], kept([value])) for value in read if value not in made]
    later = [step._replace(inputs=kept(step.inputs), outputs=kept(step.outputs)) for step in later]
    return earlier + later, kept([result])[0]


def fuse(steps: list[Step], result: Value) -> list[Instruction]:
    fusion = _Fusion(Counter([result, *(value for step in steps for value in step.inputs)]))
    for step in steps:
        fusion.take(step)
    fusion.stored(result)
    return fusion.instructions


class _Fusion:
    def __init__(self, readers: Counter[Value]) -> None:
        self._readers, self.instructions = readers, list[Instruction]()
        self._views: dict[Value, Operand] = {}
        """Values that are computed as they are read."""
        self._open: dict[Value, Instruction] = {}
        """Instructions that wait until their result is read, since the next step may join them."""

    def take(self, step: Step) -> None:
        inputs, outputs = step.inputs, step.outputs
        call: list[Any] = [step.operation, *step.settings]
        match call:
            case ("split",):
                whole = self._unchanged(inputs[0])
                at = whole.offset
                for part in outputs:
                    self._views[part] = replace(Operand.of(part), value=whole.value, offset=at)
                    at += width_of(part)
            case "norm", norm, centres:
                self._views[outputs[0]] = replace(self._unchanged(inputs[0]), norm=(norm, centres))
            case "rope", rope:
                x = self.stored(inputs[0]) if self._read(inputs[0]).rope else self._read(inputs[0])
                self._views[outputs[0]] = replace(x, rope=rope)
            case "scale", by if not self._can_join(inputs[0]):
                x = self._read(inputs[0])
                self._views[outputs[0]] = replace(x, scale=x.scale * by)
            case "scale", by:
                opened = self._open.pop(inputs[0])
                self._open[outputs[0]] = replace(opened, outputs=outputs, scale=opened.scale * by)
            case "activation", name:
                opened = self._opened(inputs[0], self._can_activate(inputs[0], name))
                self._open[outputs[0]] = replace(opened, outputs=outputs, activation=name)
            case ("add",):
                added, own = sorted(inputs, key=self._can_join)
                opened = self._opened(own, self._can_join(own))
                self._open[outputs[0]] = replace(opened, outputs=outputs, added=self.stored(added).value)
            case "linear", _:
                x = self._read(inputs[0])
                if x.scale != 1:  # Heads and RoPE never come here: a product's rows have one dimension.
                    x = self.stored(inputs[0])
                self._open[outputs[0]] = Instruction("product", [x], outputs, step.settings)
            case kernel, *_:
                views = {"attention": 3, "gated": 1}.get(kernel, 0)  # How many inputs it can take as views.
                operands = [*map(self._read, inputs[:views]), *map(self.stored, inputs[views:])]
                self.instructions.append(Instruction(kernel, operands, outputs, step.settings))

    def stored(self, value: Value) -> Operand:
        if value in self._views:
            self.instructions.append(Instruction("map", [self._views.pop(value)], [value]))
        return self._read(value)

    def _read(self, value: Value) -> Operand:
        if value in self._open:
            self.instructions.append(self._open.pop(value))
        return self._views.get(value) or Operand.of(value)

    def _unchanged(self, value: Value) -> Operand:
        return self._read(value) if self._read(value).is_unchanged else self.stored(value)

    def _can_join(self, value: Value) -> bool:
        return value in self._open and self._readers[value] == 1 and not self._open[value].added

    def _can_activate(self, value: Value, name: str) -> bool:
        if not self._can_join(value) or (one := self._open[value]).activation != "none" or one.scale != 1:
            return False
        return name != "silu_and_mul" or (one.kernel == "product" and one.settings[0].gated)

    def _opened(self, value: Value, joins: bool) -> Instruction:
        return self._open.pop(value) if joins else Instruction("map", [self._read(value)], [])
