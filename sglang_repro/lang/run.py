"""Runs programs: one on the calling thread or in the background, or many on a bounded number of threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from sglang_repro.lang.defaults import global_config
from sglang_repro.lang.interpreter import Environment
from sglang_repro.lang.state import Family, ProgramState
from sglang_repro.lang.stream import all_or_first_failure
from sglang_repro.protocol import Clock, resolve

current_run: ContextVar[ProgramRun | None] = ContextVar("current_run", default=None)
"""The run whose function this thread is in, from which a program that it calls inherits."""

# By clock, so that the programs of a new engine in lockstep get the same names as those of the last.
_numbers: WeakKeyDictionary[Clock, Iterator[int]] = WeakKeyDictionary()


class ProgramRun:
    """One execution of a program, and what a measurement needs to know of it."""

    environment: Environment

    def __init__(self, body: Callable[[ProgramState], Any], environment: Environment) -> None:
        self._body = body
        self._clock = environment.backend.clock
        self._caller = caller = current_run.get()
        # A run that its caller waits for, on the same back end, counts as the same program.
        outer = caller.environment if caller else None
        self._is_part = outer is not None and outer.backend is environment.backend and not environment.streams
        if outer and self._is_part:
            program, turns = outer.program, outer.turns
        else:
            program = environment.program or f"program-{next(_numbers.setdefault(self._clock, count()))}"
            turns = count()
        self.environment = environment = replace(environment, program=program, turns=turns)
        self._family = Family()
        self.state = ProgramState(environment, self._family)
        self.started_at = self.finished_at = 0.0
        self.error: BaseException | None = None
        self.variables: dict[str, Any] = {}
        """The variables that got a value. One that only branches have is a list."""
        self._called: set[ProgramRun] = set()

    def start(self) -> None:
        """Execute on a thread of its own."""
        ended: Future[None] = Future()
        self._family.ended = ended

        def work() -> None:
            self._family.thread = threading.get_ident()
            with suppress(BaseException):  # The state has it, for its readers.
                self.execute()
            self._family.thread = None
            ended.set_result(None)

        self._clock.start([work])

    def execute(self) -> None:
        """Returns once the last call of every branch has ended. An error is kept, not raised."""
        with self._clock.program_turn():
            self._execute()

    def _execute(self) -> None:
        self.started_at = self._clock.now()
        outer = current_run.set(self)
        if self._caller is not None:
            self._caller._called.add(self)
            if (reason := self._caller._family.cancelled_by) is not None:
                self.cancel(reason)
        try:
            self.state._returned = self._body(self.state)
            self._wait_for_branches()
            if global_config.verbosity >= 2:
                print(self.state.text())
        except BaseException as error:
            self._fail(error)
        finally:
            self.finished_at = self._clock.now()
            current_run.reset(outer)
            if self._caller is not None:
                self._caller._called.discard(self)
            self.variables = self._reached()
            self._family.members = [self.state]  # A batch keeps its states, and need not keep their branches.
            self._say_ended()

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.cancel(error)
        if not isinstance(error, Exception):
            raise error

    def _say_ended(self) -> None:
        """A user's back end need not inherit from Backend, and so may lack the method."""
        if not self._is_part and (end_program := getattr(self.environment.backend, "end_program", None)):
            try:
                end_program(self.environment.program)
            except Exception as error:
                self._fail(error)

    def cancel(self, reason: BaseException | None = None) -> None:
        self._family.cancelled_by = reason = reason or CancelledError("the program was cancelled")
        for state in list(self._family.members):
            state._stream.cancel(reason)
        for run in list(self._called):
            run.cancel(reason)

    def _wait_for_branches(self) -> None:
        """A branch's failure fails the program, unless the program has seen it and gone on."""
        root, *branches = self._family.members
        seen = [branch._stream.error for branch in branches if branch._failure_was_seen]

        def is_handled(branch: ProgramState) -> bool:
            return branch._failure_was_seen or bool(branch._stream.error and branch._stream.error in seen)

        outcome = all_or_first_failure([root._last, *(one._last for one in branches if not is_handled(one))])
        self._clock.wait(outcome)
        outcome.result()
        for branch in branches:
            self._clock.wait(branch._last)
        root.sync()

    def _reached(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for state in self._family.members:
            for name, slot in state._own_variables.items():
                result = slot.result
                if not result.done() or result.exception():
                    continue
                if state is self.state:
                    variables[name] = result.result().value
                elif name not in self.state._variables:
                    variables.setdefault(name, []).append(result.result().value)
        return variables


def run_all(
    runs: Sequence[ProgramRun],
    clock: Clock,
    concurrency: int,
    on_finish: Callable[[int], None],
    due: Sequence[float] = (),
    patience_s: float | None = None,
) -> None:
    """Start the runs in order, `concurrency` at a time. `on_finish` gets each one's index, on its thread.

    With `due`, none starts before its time on the clock. After `patience_s` of wall time, it times out.
    If the wait is interrupted, the unfinished runs are cancelled and `on_finish` is not called again.
    """
    lock = threading.Lock()
    indexes = iter(range(len(runs)))
    unfinished = len(runs)
    ended: Future[None] = Future()

    def work() -> None:
        nonlocal unfinished
        try:
            while not ended.done() and (index := next(indexes, None)) is not None:
                if due:
                    clock.sleep(max(0.0, due[index] - clock.now()))
                if ended.done():
                    return
                runs[index].execute()
                with lock:
                    if ended.done():
                        return
                    on_finish(index)
                    unfinished -= 1
                    if not unfinished:
                        ended.set_result(None)
        except BaseException as error:  # Such as SystemExit, which would else end only this thread.
            with lock:
                resolve(ended, error)

    if not runs:
        return
    try:
        clock.start([work] * min(concurrency, len(runs)))
        if patience_s is None:
            clock.wait(ended)
        ended.result(patience_s)
    except BaseException:
        with lock:
            ended.cancel()
        for run in runs:
            run.cancel()
        raise


def states_in_order(
    runs: Sequence[ProgramRun],
    clock: Clock,
    concurrency: int,
    progress: AbstractContextManager[Callable[[], object]],
) -> Iterator[ProgramState]:
    """Runs them in the background, from the first state that is asked for. Closing it cancels the rest."""
    ends = [Future[None]() for _ in runs]

    def drive() -> None:
        try:
            run_all(runs, clock, concurrency, finish)
        except BaseException as error:
            for end in ends:
                resolve(end, error)

    def finish(index: int) -> None:
        ends[index].set_result(None)
        if is_closed:
            raise CancelledError("the batch was closed")

    is_closed = False
    clock.start([drive])
    try:
        with progress as advance:
            for run, end in zip(runs, ends, strict=True):
                clock.wait(end)
                end.result()
                advance()
                yield run.state
    finally:
        is_closed = True
        for run, end in zip(runs, ends, strict=True):
            if not end.done():
                run.cancel()
