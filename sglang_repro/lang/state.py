"""The `s` of a program."""

from concurrent.futures import Future
from typing import Any, Self, TypeVar

from sglang_repro.lang.interpreter import Interpreter, Variable
from sglang_repro.lang.ir import Expression, Gen, Select, statements
from sglang_repro.lang.stream import Stream

T = TypeVar("T")


class ProgramState:
    """`+=` returns at once. Reading waits, and raises the error of a statement that failed."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._stream = Stream()
        self._variables: dict[str, Future[Any]] = {}
        self._last: Future[Any] | None = None

    def __iadd__(self, value: str | Expression) -> Self:
        for statement in statements(value):
            self._last = self._stream.push(self._interpreter.execute(statement))
            if isinstance(statement, Gen | Select) and statement.name is not None:
                self._variables[statement.name] = self._last
        return self

    def __getitem__(self, name: str) -> str:
        return self._variable(name).value

    def __contains__(self, name: str) -> bool:
        return name in self._variables

    def get_meta_info(self, name: str) -> dict[str, Any]:
        return self._variable(name).meta_info

    def text(self) -> str:
        self.sync()
        return self._interpreter.text

    def sync(self) -> None:
        """Wait for everything appended so far."""
        if (error := self.error()) is not None:
            raise error

    def error(self) -> BaseException | None:
        """Wait for everything appended so far, and return the failure if there was one."""
        if self._last is not None:
            self._interpreter.backend.clock.wait(self._last)
        return self._stream.error

    def _variable(self, name: str) -> Variable:
        if name not in self._variables:
            self.sync()
            raise KeyError(f"the program has no variable {name!r}; it has {list(self._variables)}")
        self._interpreter.backend.clock.wait(self._variables[name])
        variable: Variable = self._variables[name].result()
        return variable
