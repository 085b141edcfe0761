"""`@function`, and the ways to run what it makes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast, overload

from sglang_repro.inputs.reply_layout import Render
from sglang_repro.lang.base_state import State
from sglang_repro.lang.compiler import run_graph
from sglang_repro.lang.defaults import global_config
from sglang_repro.lang.graph import Graph
from sglang_repro.lang.interpreter import Environment
from sglang_repro.lang.movement import move_constants
from sglang_repro.lang.run import ProgramRun, current_run, run_all, states_in_order
from sglang_repro.lang.settings import CALL_SETTINGS, Frontend, given, given_to_call, origin_with
from sglang_repro.lang.state import ProgramState
from sglang_repro.lang.tracer import TraceError, Tracer, current_trace
from sglang_repro.progress import program_progress
from sglang_repro.protocol import Backend, Message, require_integer

DEFAULT_THREADS = 64

Batch = Iterable[Mapping[str, Any] | Sequence[Any]]


@dataclass(frozen=True)
class Movement:
    program: Program
    diff: str
    """The change to the prompt, a sentence a line. Empty if nothing moved."""
    tokens_gained: int | None
    """By the constant prefix, as the back end counts them."""

    def __str__(self) -> str:
        return f"{self.diff or 'Nothing moved.'}\nThe constant prefix gains {self.tokens_gained} tokens."


class Program:
    graph: Graph | None = None
    """What it runs, if it is compiled."""

    def __init__(self, body: Callable[..., Any], lookahead: int = 0) -> None:
        self.func, self._lookahead, self._bound = body, lookahead, dict[str, Any]()
        self._signature = inspect.signature(body)
        self._run_keywords = (CALL_SETTINGS | {"stream", "frontend"}) - set(self._signature.parameters)
        if any(one.kind is one.VAR_KEYWORD for one in self._signature.parameters.values()):
            self._run_keywords -= {"tenant", "hints", "max_tokens"}  # Likely names for arguments of its own.
        self.__name__, self.__doc__ = getattr(body, "__name__", "program"), body.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Given a state first, go on with that state, as a plain function would. Else the same as `run`."""
        if args and isinstance(args[0], State):
            return self._with_arguments(args[1:], kwargs)(args[0])
        return self.run(*args, **kwargs)

    def bind(self, **arguments: Any) -> Program:
        """The same program, with defaults for these arguments."""
        self._signature.bind_partial(None, **arguments)
        program = copy(self)
        program._bound = self._bound | arguments
        return program

    def run(self, *args: Any, backend: Backend | None = None, **kwargs: Any) -> ProgramState:
        """Run the program to its end, and raise its error if it fails. With `stream=True`, return at once.

        A keyword that the program does not take, such as `temperature`, is a default for its `gen` calls.
        """
        settings = {name: kwargs.pop(name) for name in self._run_keywords & set(kwargs)}
        streams, frontend = bool(settings.pop("stream", False)), settings.pop("frontend", None)
        if (tracer := current_trace.get()) is not None:
            if backend is not None:
                raise TraceError(f"{self.__name__} has a back end of its own, which a graph cannot hold")
            return cast(
                ProgramState, tracer.call(self._with_arguments(args, kwargs), given_to_call(settings))
            )
        run = self.prepare(args, kwargs, replace(_environment(backend, settings, frontend), streams=streams))
        if streams:
            run.start()
        else:
            run.execute()
            run.state.sync()
        return run.state

    @overload
    def run_batch(
        self, batch: Batch, *, generator_style: Literal[True], **options: Any
    ) -> Iterator[ProgramState]: ...
    @overload
    def run_batch(self, batch: Batch, **options: Any) -> list[ProgramState]: ...
    def run_batch(
        self,
        batch: Batch,
        *,
        backend: Backend | None = None,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        frontend: Mapping[str, bool] | None = None,
        generator_style: bool = False,
        **settings: Any,
    ) -> Any:
        """Run the program on each dict (or list) of arguments, and return the states in that order.

        One program's failure does not stop the others: its state has `error()`, and reading it raises.
        With `generator_style`, it returns an iterator that gives each state as soon as its turn has come.
        """
        if current_trace.get() is not None:
            raise TraceError("the program calls run_batch, which a graph cannot hold")
        threads: Any = DEFAULT_THREADS if num_threads == "auto" else num_threads
        require_integer("num_threads", threads, 1)
        environment = _environment(backend, settings, frontend)
        calls = list(map(_split_arguments, batch))
        runs = [self.prepare(args, kwargs, environment) for args, kwargs in calls]
        may_warm = environment.frontend.hint and global_config.enable_precache_with_tracing
        if len(runs) > 1 and may_warm:
            self.cache_prefix(environment, [self._named(args, kwargs) for args, kwargs in calls])
        progress = program_progress(self.__name__, len(runs), enabled=progress_bar)
        if generator_style:
            return states_in_order(runs, environment.backend.clock, threads, progress)
        with progress as advance:
            run_all(runs, environment.backend.clock, threads, lambda _: advance())
        return [run.state for run in runs]

    def trace(self, *, backend: Backend | None = None, **constants: Any) -> Graph:
        """The dataflow graph. The arguments that are not given stand in it as placeholders."""

        def render(messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
            return _require_backend(backend).render_chat(
                messages, add_generation_prompt=add_generation_prompt
            )

        return self._trace(render, constants, prefix_only=False)

    def compile(self, *, backend: Backend | None = None, **constants: Any) -> Program:
        """A program that runs this one's graph, and takes the arguments that stayed placeholders."""
        return self._compiled(self.trace(backend=backend, **constants), constants)

    def move_constants(self, *, backend: Backend | None = None, **constants: Any) -> Movement:
        """Have the back end's model move constant sentences in front of the arguments. Read the change."""
        backend = _require_backend(backend)
        graph = self.trace(backend=backend, **constants)
        graph, diff, gain = move_constants(graph, lambda body: Program(body).run(backend=backend))
        return Movement(self._compiled(graph, constants), diff, gain)

    def _compiled(self, graph: Graph, constants: Mapping[str, Any]) -> Program:
        state = next(iter(self._signature.parameters.values()))
        signature = inspect.Signature([state, *self._open_parameters(constants)])

        def body(s: ProgramState, /, *args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(s, *args, **kwargs)
            arguments.apply_defaults()
            return run_graph(graph, s, arguments.arguments)

        body.__name__, body.__signature__ = self.__name__, signature  # type: ignore[attr-defined]
        program = Program(body, self._lookahead)
        # An argument that has become a constant, such as `n`, must not turn into a setting.
        program.graph, program._run_keywords = graph, self._run_keywords
        return program

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], environment: Environment) -> ProgramRun:
        """A run that has not started; for the harness."""
        return ProgramRun(self._with_arguments(args, kwargs), replace(environment, lookahead=self._lookahead))

    def require_arguments(self, kwargs: Mapping[str, Any]) -> None:
        """Raises TypeError unless the program takes these; for the harness."""
        self._with_arguments((), kwargs)

    def _with_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[Any], Any]:
        positional = list(self._signature.parameters)[1 : 1 + len(args)]
        kwargs = {**{name: value for name, value in self._bound.items() if name not in positional}, **kwargs}
        try:
            self._signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}(): {error}") from None
        return lambda state: self.func(state, *args, **kwargs)

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(list(self._signature.parameters)[1:], args, strict=False)), **kwargs}

    def _open_parameters(self, constants: Mapping[str, Any]) -> list[inspect.Parameter]:
        """A default that is not text is a setting, such as a count or a flag, and is traced as a constant."""
        return [
            parameter
            for name, parameter in list(self._signature.parameters.items())[1:]
            if name not in constants
            and name not in self._bound
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and (parameter.default is parameter.empty or isinstance(parameter.default, str))
        ]

    def _trace(self, render: Render, constants: Mapping[str, Any], *, prefix_only: bool) -> Graph:
        if self.graph is not None:
            return self.graph
        tracer = Tracer(self.__name__, render, prefix_only=prefix_only)
        placeholders = {
            open_.name: tracer.placeholder(open_.name) for open_ in self._open_parameters(constants)
        }
        return tracer.trace(self._with_arguments((), {**placeholders, **constants}))

    def cache_prefix(self, environment: Environment, batch: Sequence[Mapping[str, Any]]) -> None:
        """Caches the prefix that the whole batch shares. An argument is in it only if equal and immutable."""
        constants = {
            name: value
            for name, value in batch[0].items()
            if isinstance(value, str | int | float)
            and all(type(other.get(name)) is type(value) and other[name] == value for other in batch)
        }
        with suppress(ValueError, TypeError):  # The runs will report it, if it matters.
            graph = self._trace(environment.template.render, constants, prefix_only=True)
            start = graph.constant_start(environment.template)
            environment.backend.clock.wait(environment.submit_hint(start, origin_with(environment.settings)))


@overload
def function(body: Callable[..., Any], num_api_spec_tokens: int | None = None) -> Program: ...
@overload
def function(*, num_api_spec_tokens: int | None = None) -> Callable[[Callable[..., Any]], Program]: ...
def function(body: Callable[..., Any] | None = None, num_api_spec_tokens: int | None = None) -> Any:
    """Make a program of a Python function whose first parameter is the state.

    On an API, a call may write `num_api_spec_tokens` past its stop, to answer the calls that follow.
    """
    lookahead = 0 if num_api_spec_tokens is None else num_api_spec_tokens
    require_integer("num_api_spec_tokens", lookahead, 0)
    return partial(Program, lookahead=lookahead) if body is None else Program(body, lookahead)


def _require_backend(backend: Backend | None) -> Backend:
    caller = current_run.get()
    backend = backend or (caller.environment.backend if caller else global_config.default_backend)
    if backend is None:
        raise ValueError("there is no back end: pass backend=, or call set_default_backend")
    return backend


def _environment(
    backend: Backend | None, settings: Mapping[str, Any], frontend: Mapping[str, bool] | None
) -> Environment:
    """A program that another one runs inherits whatever it is not given."""
    backend, caller = _require_backend(backend), current_run.get()
    inherited = caller.environment if caller else Environment(backend)
    defaults = caller.state._settings if caller else {}
    return Environment(
        backend,
        {**defaults, **given(settings)},
        inherited.frontend if frontend is None else Frontend.from_dict(frontend),
        calls=inherited.calls if backend is inherited.backend else None,
    )


def _split_arguments(arguments: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(arguments, Mapping):
        return (), arguments
    if isinstance(arguments, list | tuple):
        return arguments, {}
    raise ValueError(f"each item of a batch must be a dict or a list of arguments, not {arguments!r}")
