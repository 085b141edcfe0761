"""Hands instructions to the extension, and replays them. A PyTorch call runs between two of its programs."""

from collections.abc import Callable, Collection
from itertools import count, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sglang_repro.runtime.kernels.cpu import CpuKernels, Plan, norm_arrays
from sglang_repro.runtime.kernels.replay.fusion import Instruction, Operand, fuse, keep_wanted_rows, width_of
from sglang_repro.runtime.kernels.replay.recording import Forward, Value, found_in, record, substituted

Tensors = dict[Value, Tensor]
Part = Callable[[Tensors, Plan, Tensor], None]
"""Adds to the tensors, given the plan and the wanted rows."""


class Replay:
    def __init__(self, forward: Forward, ops: CpuKernels, width: int) -> None:
        """Raises if the forward pass cannot be recorded."""
        self._ops = ops
        self._states, self._positions, steps, result = record(forward, ops, width)
        steps, self._result = keep_wanted_rows(steps, result)
        self.instructions = fuse(steps, self._result)
        self.is_one_call = all(one.kernel != "torch" for one in self.instructions)

        last_reader = {value: one for one in self.instructions for value in one.inputs}
        self._parts: list[tuple[Part, list[Value]]] = []
        """Each part, with those of its inputs that can be freed after it."""
        for is_torch, group in groupby(self.instructions, lambda one: one.kernel == "torch"):
            for own in ([one] for one in group) if is_torch else [list(group)]:
                spent = {value for one in own for value in one.inputs if last_reader[value] is one}
                spent.discard(self._result)
                part = _call(*own) if is_torch else self._program(own, spent)
                self._parts.append((part, list(spent.difference(one.outputs[0] for one in own))))

    def __call__(self, x: Tensor, plan: Plan, wanted: Tensor) -> Tensor:
        """The wanted rows of the result."""
        tensors = {self._states: x, self._positions: plan.positions}
        for part, spent in self._parts:
            part(tensors, plan, wanted)
            for value in spent:
                del tensors[value]
        return tensors[self._result]

    def _program(self, instructions: list[Instruction], spent: Collection[Value]) -> Part:
        made = dict.fromkeys(one.outputs[0] for one in instructions)
        given = list(
            dict.fromkeys(value for one in instructions for value in one.inputs if value not in made)
        )
        left = [value for value in made if value not in spent]
        numbers = _number_buffers(instructions, given + left)
        native, workspace, widths = self._ops.native, self._ops.workspace, list(map(width_of, given + left))

        def value(one: Value) -> Any:
            return native.Value(numbers[one], width_of(one), one.is_kept)

        def operand(x: Operand) -> Any:
            rope = x.rope and (x.rope.frequencies.numpy(), x.rope.gain)
            norm = x.norm and norm_arrays(*x.norm)
            return native.Operand(value(x.value), x.offset, x.width, x.size, norm, x.scale, rope)

        program = native.Program(max(numbers.values()) + 1)
        for one in instructions:
            epilogue = native.Activation[one.activation], one.scale, one.added and value(one.added)
            result = native.Result(value(one.outputs[0]), *epilogue)
            settings = _native_settings(one, self._ops)
            getattr(program, one.kernel)(*map(operand, one.operands), result, *settings)

        def run(tensors: Tensors, plan: Plan, wanted: Tensor) -> None:
            # In NumPy, whose calls cost a fraction of torch's once the weights have swept the caches.
            arrays, rows = [np.ascontiguousarray(tensors[one].numpy()) for one in given], wanted.numpy()
            for one in left:
                arrays.append(np.empty((len(rows) if one.is_kept else plan.rows, *one.row_shape), np.float32))
                tensors[one] = torch.from_numpy(arrays[-1])
            flat = [array.reshape(len(array), width) for array, width in zip(arrays, widths, strict=True)]
            program.run(workspace, flat, plan.native, rows)

        return run


def _call(instruction: Instruction) -> Part:
    function, *arguments = instruction.settings

    def run(tensors: Tensors, *_: Any) -> None:
        args, kwargs = substituted(arguments, Value, tensors.__getitem__)
        tensors.update(zip(instruction.outputs, found_in(function(*args, **kwargs), Tensor), strict=True))

    return run


def _number_buffers(instructions: list[Instruction], arrays: list[Value]) -> dict[Value, int]:
    """Python's arrays come first. A buffer is used again once its value has been read for the last time."""
    numbers = {value: number for number, value in enumerate(arrays)}
    last_reader = {value: one for one in instructions for value in one.inputs if value not in numbers}
    taken: set[int] = set()
    for one in instructions:
        spent = {value: numbers[value] for value in one.inputs if last_reader.get(value) is one}
        if (output := one.outputs[0]) not in numbers:
            if one.added in spent:  # A sum goes in the place of the residual.
                numbers[output] = spent.pop(one.added)
            else:
                numbers[output] = next(number for number in count(len(arrays)) if number not in taken)
            taken.add(numbers[output])
        taken.difference_update(spent.values())
    return numbers


def _native_settings(instruction: Instruction, ops: CpuKernels) -> tuple[Any, ...]:
    call: list[Any] = [instruction.kernel, *instruction.settings]
    match call:
        case "product", matrix:
            return (matrix.native,)
        case "attention", pool, window, places, scoring, *only_wanted:
            return ops.native_cache(pool, window, places, scoring), any(only_wanted)
        case "gated", activation:
            return (ops.native.Activation[activation],)
        case "experts", (router, gate_up, down, per_token):
            return router.native, [one.native for one in gate_up], [one.native for one in down], per_token
    return tuple(substituted(instruction.settings, Tensor, Tensor.numpy))
