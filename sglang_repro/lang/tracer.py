"""Runs a program's function on placeholders, and records what it appends as a graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, NoReturn, Self

from sglang_repro.inputs.reply_layout import Render
from sglang_repro.lang.base_state import State, variables_of
from sglang_repro.lang.graph import Graph, Kind, Node, StatementKind
from sglang_repro.lang.ir import Expression, Gen, Pause, RoleBegin, RoleEnd, Select, Show, Text, variable_name

# In an f-string a placeholder becomes a mark. Trimming, splitting, escaping or recasing the string damages
# the mark and leaves its tag, and so is noticed.
_TAG = "7390458126"
_MARK = re.compile(rf" \ue000Mark{_TAG}-(\d+)\n")

_KINDS: dict[type, StatementKind] = {
    Gen: "gen",
    Select: "select",
    Show: "image",
    Pause: "pause",
    RoleBegin: "role",
    RoleEnd: "role",
}

current_trace: ContextVar[Tracer | None] = ContextVar("current_trace", default=None)


class TraceError(ValueError):
    """The program's shape depends on values that only a run has."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if tracer := current_trace.get():  # The program may catch it, as around an `int(...)`.
            tracer.refusal = self


class Placeholder(Expression):
    """An argument or a model's output. It can be appended, added to text and put in an f-string."""

    def __init__(self, number: int, name: str, source: Node | None) -> None:
        self.number, self.name, self.source = number, name, source

    def __format__(self, form: str) -> str:
        return self._refuse() if form else str(self)

    def __str__(self) -> str:
        return f" \ue000Mark{_TAG}-{self.number}\n"

    def __repr__(self) -> str:
        return f"<{self.name} {_TAG}>"

    def _refuse(self, *_: object) -> NoReturn:
        advice = "give it to trace() as a constant" if self.source is None else "run the program instead"
        raise TraceError(f"the program looks at the value of {self.name!r}, which a trace lacks; {advice}")

    __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = __getattr__ = __hash__ = _refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __int__ = __index__ = __float__ = _refuse


class _PrefixEnded(BaseException):
    pass


class Tracer:
    def __init__(self, name: str, render: Render, *, prefix_only: bool = False) -> None:
        self._name, self._render, self._prefix_only = name, render, prefix_only
        self._nodes: list[Node] = []
        self._placeholders: list[Placeholder] = []
        self._caller: TracedState | None = None
        self.state_numbers = count()
        self.refusal: TraceError | None = None

    def trace(self, body: Callable[[TracedState], Any]) -> Graph:
        """With `prefix_only`, the function is abandoned at its first call or failure."""
        outer, returned = current_trace.set(self), None
        try:
            with suppress(_PrefixEnded):
                returned = self.parsed(self.call(body, {}).ret_value)
            if self.refusal:
                raise self.refusal
        except Exception as error:
            if not self._prefix_only:
                if isinstance(error, TraceError):
                    raise
                raise TraceError(f"{self._name} fails on placeholders: {error!r}") from error
        finally:
            current_trace.reset(outer)
        return Graph(self._name, tuple(self._nodes), self._render, returned)

    def call(self, body: Callable[[TracedState], Any], settings: Mapping[str, Any]) -> TracedState:
        """As in a run, a program has the defaults of the one that runs it."""
        caller = self._caller
        defaults = caller._settings if caller else {}
        self._caller = state = TracedState(self, {**defaults, **settings}, "start", ())
        state.ret_value = body(state)
        self._caller = caller
        return state

    def placeholder(self, name: str, source: Node | None = None) -> Placeholder:
        self._placeholders.append(Placeholder(len(self._placeholders), name, source))
        return self._placeholders[-1]

    def record(self, node: Node) -> Node:
        if self._prefix_only and node.kind not in ("start", "constant", "role", "scope", "set"):
            raise _PrefixEnded
        self._nodes.append(node)
        return node

    def pieces(self, text: str) -> list[str | Placeholder]:
        pieces: list[str | Placeholder] = []
        for index, part in enumerate(_MARK.split(text)):
            if index % 2:
                pieces.append(self._placeholders[int(part)])
            elif part:
                pieces.append(constant(part, "text that it has edited"))
        return pieces

    def parsed(self, value: Any) -> Any:
        """A return value, which may hold placeholders in lists, tuples and dicts."""
        if isinstance(value, dict):
            return {constant(key, "a key"): self.parsed(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.parsed, value))
        return value if isinstance(value, Placeholder) else constant(value, "a value that it returns")


def constant(value: Any, what: str) -> Any:
    if _TAG in repr(value):
        raise TraceError(f"the program puts an argument or output into {what}, which a graph cannot hold")
    return value


class TracedState(State):
    ret_value: Any = None

    def __init__(
        self, tracer: Tracer, settings: Mapping[str, Any], kind: Kind, sources: tuple[Node, ...]
    ) -> None:
        super().__init__(settings)
        self._tracer, self._number = tracer, next(tracer.state_numbers)
        self._record(kind, None, sources)

    def __getitem__(self, name: str) -> Any:
        return self._variables[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._record("set", (name, constant(value, "a variable that it sets")))
        self._define(name, value)

    def __contains__(self, name: str) -> bool:
        return name in self._variables

    def sync(self) -> None:
        """Does nothing, since each node of a graph waits for just what it needs."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TraceError("the program reads its text, errors or meta_info, which a trace lacks")

    text = messages = error = get_meta_info = text_iter = _refuse

    def _append(self, statement: Expression) -> None:
        if isinstance(statement, Text | Placeholder):
            for piece in self._tracer.pieces(statement.text) if isinstance(statement, Text) else [statement]:
                if isinstance(piece, str):
                    self._record("constant", Text(piece))
                elif piece.source is None:
                    self._record("argument", piece.name)
                else:
                    self._record("variable", piece.name, (piece.source,))
            return
        constant(statement, "a call's name, settings or choices")
        node = self._record(_KINDS.get(type(statement), "scope"), statement)
        if (name := variable_name(statement)) is not None:
            self._define(name, self._tracer.placeholder(name, node))

    def _fork(self, size: int) -> list[Self]:
        fork = self._record("fork", size)
        branches = [type(self)(self._tracer, self._settings, "branch", (fork,)) for _ in range(size)]
        for branch in branches:
            branch._variables = dict(self._variables)
        return branches

    def _join(self, branches: Sequence[Self], mode: str) -> None:
        self._record("join", mode, tuple(branch._latest for branch in branches))
        for name, values in variables_of(branches).items():
            self._define(name, values)

    def _record(self, kind: Kind, content: Any, sources: tuple[Node, ...] = ()) -> Node:
        self._latest = self._tracer.record(Node(kind, self._number, content, sources))
        return self._latest
