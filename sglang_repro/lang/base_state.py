"""What a program can do with its `s`, whether it is being run or traced."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partialmethod
from typing import Any, Generic, Self, TypeVar

from sglang_repro.lang.defaults import global_config
from sglang_repro.lang.ir import Expression, Gen, RoleBegin, RoleEnd, ScopeBegin, ScopeEnd, Select, statements
from sglang_repro.lang.primitives import in_role
from sglang_repro.lang.settings import given_to_call
from sglang_repro.protocol import require_choice, require_flag, require_integer

GATHER, CONTINUE = JOIN_MODES = ("gather_variable", "concate_and_append")
SPLICE = "splice"
"""The mode that CONTINUE becomes with `splice_kv`."""


class State(ABC):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        """The defaults of its calls."""
        self._variables: dict[str, Any] = {}
        self._own_variables: dict[str, Any] = {}
        """Without those that a branch has from its parent."""

    @abstractmethod
    def _append(self, statement: Expression) -> None: ...

    @abstractmethod
    def _fork(self, size: int) -> Sequence[Self]: ...

    @abstractmethod
    def _join(self, branches: Sequence[Self], mode: str) -> None: ...

    @abstractmethod
    def __getitem__(self, name: str) -> Any: ...

    @abstractmethod
    def __setitem__(self, name: str, value: Any) -> None: ...

    def __iadd__(self, value: str | Expression) -> Self:
        for statement in statements(value):
            if isinstance(statement, Gen | Select):
                statement = replace(statement, settings={**self._settings, **statement.settings})
            self._append(statement)
        return self

    def get_var(self, name: str) -> Any:
        return self[name]

    def set_var(self, name: str, value: Any) -> None:
        self[name] = value

    def set_defaults(self, **settings: Any) -> None:
        """For this state's later calls and forks: `tenant`, `priority`, `hints`, or any setting of `gen`."""
        self._settings = {**self._settings, **given_to_call(settings)}

    def _turn(self, role: str, content: str | Expression | None = None) -> Any:
        """Append a turn; or without content, open one for the length of a `with` block."""
        if content is None:
            return self._between(RoleBegin(role), RoleEnd(role))
        self.__iadd__(in_role(role, content))
        return ""  # So that `s += s.user(...)` appends it once, too.

    system = partialmethod(_turn, "system")
    user = partialmethod(_turn, "user")
    assistant = partialmethod(_turn, "assistant")

    def var_scope(self, name: str) -> Any:
        """Keep the text that a `with` block appends as a variable."""
        return self._between(ScopeBegin(), ScopeEnd(name))

    def fork(self, size: int = 1) -> Forks[Self]:
        """Branches that each start with this state's text and variables, and run side by side."""
        require_integer("the number of forks", size, 0)
        return Forks(self, self._fork(size))

    @contextmanager
    def copy(self) -> Iterator[Self]:
        """One branch, for the length of a `with` block."""
        forks = self.fork(1)
        yield forks[0]
        forks.join()

    def _define(self, name: str, value: Any) -> None:
        self._variables[name] = self._own_variables[name] = value

    @contextmanager
    def _between(self, begin: Expression, end: Expression) -> Iterator[None]:
        self._append(begin)
        yield
        self._append(end)


def variables_of(branches: Sequence[State]) -> dict[str, list[Any]]:
    """Those that the branches have defined themselves, as a list for each name."""
    lists: dict[str, list[Any]] = {}
    for branch in branches:
        for name, value in branch._own_variables.items():
            lists.setdefault(name, []).append(value)
    return lists


S = TypeVar("S", bound=State)


class Forks(Generic[S]):
    def __init__(self, parent: S, branches: Sequence[S]) -> None:
        self._parent, self._branches = parent, list(branches)

    def __len__(self) -> int:
        return len(self._branches)

    def __iter__(self) -> Iterator[S]:
        return iter(self._branches)

    def __getitem__(self, index: int) -> S:
        return self._branches[index]

    def __setitem__(self, index: int, branch: S) -> None:
        """Python ends `forks[i] += text` with this."""
        if branch is not self._branches[index]:
            raise ValueError("a branch cannot be replaced")

    def __iadd__(self, value: str | Expression | Sequence[Any] | Callable[[int], Any]) -> Self:
        """Append the same to each branch, or an item of a list, or what a function gives for its index."""
        if isinstance(value, list | tuple) and len(value) != len(self):
            raise ValueError(f"there are {len(self)} branches and {len(value)} items to append")
        for index, branch in enumerate(self):
            own: Any = value(index) if callable(value) else value
            branch += value[index] if isinstance(value, list | tuple) else own
        return self

    def join(self, mode: str = GATHER, *, splice_kv: bool | None = None) -> None:
        """Wait for the branches, or raise the first error among them.

        The parent gets each of their variables as a list. With "concate_and_append" it gets their text too.
        With `splice_kv` it takes the KV that they computed apart, which saves work and can alter answers.
        """
        require_choice("mode", mode, JOIN_MODES)
        if splice_kv is None:
            splice_kv = mode == CONTINUE and global_config.enable_parallel_encoding
        require_flag("splice_kv", splice_kv)
        if splice_kv and mode != CONTINUE:
            raise ValueError(f"splice_kv goes with the mode {CONTINUE}")
        self._parent._join(self._branches, SPLICE if splice_kv else mode)
