"""Notes all that an object's code can reach in Python, to tell later whether any of it has changed.

A recording holds the numbers and the branches that Python chose from these. Tensors' contents are no part of
it: they are read at each replay.
"""

import dis
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import is_
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from sglang_repro.runtime.kernels.operands import Matrix
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.kernels.replay.recording import Unrecordable

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "sglang_repro", "torch", "transformers"}
_MODELS = "sglang_repro.runtime.models."
_OPAQUE = (Tensor, Matrix, Kernels, BuiltinFunctionType, CodeType, ModuleType, type)
_MOST_OBJECTS = 20_000
_MISSING = object()


class Snapshot:
    def __init__(self, root: object, method: str) -> None:
        self._holders: list[Any] = []
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._undo: list[Callable[[], None]] = []
        self._names = {method, "__call__", "__getattr__", "__getitem__"}
        """The names that the code found so far mentions. Only these attributes of a class are followed."""
        seen: dict[int, Any] = {}
        found = [root]
        while found:
            while found:
                if id(thing := found.pop()) not in seen:
                    seen[id(thing)] = thing
                    found += self._note(thing)
                if len(seen) > _MOST_OBJECTS or isinstance(thing, np.ndarray):
                    raise Unrecordable("its code reaches an array, or more objects than can be watched")
            found = [one for owner in seen.values() for one in self._named_in(owner) if id(one) not in seen]
        self._held = gc.get_referents(*self._holders)

    def has_changed(self) -> bool:
        if not _still_hold(self._holders, self._held):
            return True
        return any(space.get(name, _MISSING) is not value for space, name, value in self._globals.values())

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for space, name, value in self._globals.values():
            if value is _MISSING:
                space.pop(name, None)
            else:
                space[name] = value

    def _note(self, thing: Any) -> list[Any]:
        """Watch this object, and return the objects that it refers to."""
        if isinstance(thing, FunctionType):
            return list(self._note_function(thing)) if _is_own(thing.__module__) else []
        if isinstance(thing, type) and _is_own(thing.__module__):
            self._holders += [one for one in gc.get_referents(thing) if isinstance(one, dict)]
            self._undo.append(partial(_reset_class, thing, dict(vars(thing))))
            return list(thing.__bases__)
        if isinstance(thing, _OPAQUE):
            return []
        attributes = getattr(thing, "__dict__", None)  # Python makes it only when asked.
        held = gc.get_referents(thing)
        if isinstance(thing, dict | list | set | deque):
            contents = dict(thing) if isinstance(thing, dict) else list(thing)
            self._undo.append(partial(_refill, thing, held, contents))
        if isinstance(thing, CellType):
            with suppress(ValueError):  # It is empty.
                self._undo.append(partial(setattr, thing, "cell_contents", thing.cell_contents))
        if isinstance(thing, dict) or (gc.is_tracked(thing) and not isinstance(thing, tuple)):
            self._holders.append(thing)
        return [*held, attributes]

    def _named_in(self, owner: Any) -> list[Any]:
        if isinstance(owner, type) and _is_own(owner.__module__):
            return [vars(owner).get(name) for name in self._names]
        if isinstance(owner, ModuleType) and _is_own(owner.__name__):
            return [self._note_global(vars(owner), name) for name in self._names]
        return []

    def _note_function(self, function: FunctionType) -> Iterator[Any]:
        yield from (
            function.__closure__,
            function.__defaults__,
            function.__kwdefaults__,
            vars(function) or None,
        )
        codes = [function.__code__]
        for code in codes:
            codes += [one for one in code.co_consts if isinstance(one, CodeType)]
            self._names.update(code.co_names, (one for one in code.co_consts if isinstance(one, str)))
            for one in dis.get_instructions(code):
                if one.opname.endswith("_GLOBAL"):
                    yield self._note_global(function.__globals__, one.argval)
                elif one.opname == "IMPORT_NAME":
                    yield sys.modules.get(one.argval)

    def _note_global(self, space: dict[str, Any], name: str) -> Any:
        self._globals[id(space), name] = space, name, (value := space.get(name, _MISSING))
        return value


def _is_own(module: str | None) -> bool:
    return str(module).startswith(_MODELS) or str(module).partition(".")[0] not in _LIBRARIES


def _still_hold(holders: list[Any], held: list[Any]) -> bool:
    now = gc.get_referents(*holders)
    return len(now) == len(held) and all(map(is_, now, held))


def _refill(container: Any, held: list[Any], contents: Any) -> None:
    if not _still_hold([container], held):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _reset_class(cls: type, attributes: dict[str, Any]) -> None:
    for name in vars(cls).keys() - attributes.keys():
        delattr(cls, name)
    for name, value in attributes.items():
        if vars(cls).get(name, _MISSING) is not value:
            setattr(cls, name, value)
