"""`@function`, and the ways to run what it makes."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from sglang_repro.lang.run import ProgramRun, run_all
from sglang_repro.lang.state import ProgramState
from sglang_repro.progress import program_progress
from sglang_repro.protocol import Backend, SamplingParams, require_integer

DEFAULT_THREADS = 64

_SAMPLING_NAMES = {setting.name for setting in fields(SamplingParams)}
_default_backend: Backend | None = None


def set_default_backend(backend: Backend | None) -> None:
    """Name the back end of the runs that are given none."""
    global _default_backend
    _default_backend = backend


class Program:
    def __init__(self, body: Callable[..., Any]) -> None:
        self._body = body
        self._signature = inspect.signature(body)
        self.__name__, self.__doc__ = body.__name__, body.__doc__

    def run(self, *args: Any, backend: Backend | None = None, **kwargs: Any) -> ProgramState:
        """Run the program to its end, and raise its error if it fails.

        A keyword that the program does not take, such as `temperature`, is a default for its `gen` calls.
        """
        settings = _SAMPLING_NAMES - set(self._signature.parameters)
        sampling = {name: kwargs.pop(name) for name in settings & set(kwargs)}
        SamplingParams.from_dict(sampling)
        run = self.prepare(args, kwargs, _require_backend(backend), sampling)
        run.execute()
        run.state.sync()
        return run.state

    def run_batch(
        self,
        batch: Iterable[Mapping[str, Any] | Sequence[Any]],
        *,
        backend: Backend | None = None,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        **sampling: Any,
    ) -> list[ProgramState]:
        """Run the program on each dict (or list) of arguments, and return the states in that order.

        One program's failure does not stop the others: its state has `error()`, and reading it raises.
        """
        threads: Any = DEFAULT_THREADS if num_threads == "auto" else num_threads
        require_integer("num_threads", threads, 1)
        SamplingParams.from_dict(sampling)
        backend = _require_backend(backend)
        runs = [self.prepare(*_split_arguments(arguments), backend, sampling) for arguments in batch]
        with program_progress(self.__name__, len(runs), enabled=progress_bar) as advance:
            run_all(runs, backend.clock, threads, lambda _: advance())
        return [run.state for run in runs]

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], backend: Backend, sampling: Mapping[str, Any]
    ) -> ProgramRun:
        """A run that has not started; for the harness."""
        try:
            self._signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}(): {error}") from None
        return ProgramRun(lambda state: self._body(state, *args, **kwargs), backend, sampling)


def function(body: Callable[..., Any]) -> Program:
    """Make a program of a Python function whose first parameter is the state."""
    return Program(body)


def _require_backend(backend: Backend | None) -> Backend:
    backend = backend or _default_backend
    if backend is None:
        raise ValueError("there is no back end: pass backend=, or call set_default_backend")
    return backend


def _split_arguments(arguments: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(arguments, Mapping):
        return (), arguments
    if isinstance(arguments, list | tuple):
        return arguments, {}
    raise ValueError(f"each item of a batch must be a dict or a list of arguments, not {arguments!r}")
