"""The engine's thread. Only it touches the core; other threads send it commands, and wait on futures."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from sglang_repro.protocol import Clock, Generation, Span
from sglang_repro.runtime.core.engine_core import EngineCore, as_fault
from sglang_repro.runtime.profiling.recorder import Demand
from sglang_repro.runtime.requests.request import Request

T = TypeVar("T")

SHUT_DOWN = "the engine has been shut down"


class Call(NamedTuple):
    """A request, and where its outputs go. Cancelling the future aborts it."""

    request: Request[Any]
    future: Future[Any]
    on_progress: Callable[[Generation], None] | None = None

    def settle(self, reply: Any = None, error: BaseException | None = None) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            self.future.set_result(reply) if error is None else self.future.set_exception(error)
        except BaseException as failure:  # From a callback, or from a session: the other calls go on.
            if not self.future.done():
                self.future.set_exception(as_fault(failure))


class Executor(Protocol):
    """Where an engine's calls go: its own thread, or replicas."""

    def submit(self, calls: Sequence[Call]) -> None: ...

    def end_program(self, program: str) -> None: ...

    def stats(self) -> dict[str, int]: ...

    def flush_cache(self) -> None: ...

    def record_timeline(self, demand: Demand) -> Callable[[], list[Span]]: ...

    def stop(self) -> None: ...


class EngineLoop:
    def __init__(self, core: EngineCore, clock: Clock) -> None:
        self._core = core
        self._clock = clock
        self._calls: dict[Request[Any], Call] = {}
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Reentrant, because the garbage collector may stop the loop or cancel a call at any point.
        self._lock = threading.RLock()
        self._stopped = False
        self._booking: threading.Event | None = None
        self._last_logged = ""
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, calls: Sequence[Call]) -> None:
        """All calls join the same step, except those that must wait for their constraint to compile."""
        later = {call: wait for call in calls if (wait := call.request.compiling) and not wait.done()}
        if not self._send(partial(self._add, [call for call in calls if call not in later])):
            raise RuntimeError(SHUT_DOWN)
        for call in calls:
            call.future.add_done_callback(partial(self._on_done, call.request))
        for call, compiling in later.items():
            # A future keeps its callbacks, and the request keeps the future: so the list is emptied.
            compiling.add_done_callback(partial(self._add_late, [call]))

    def ask(self, question: Callable[[EngineCore], T]) -> T:
        """Run a function between two steps, after every command sent before it."""
        if threading.current_thread() is self._thread:
            return question(self._core)
        answer: Future[T] = Future()

        def respond() -> None:
            try:
                answer.set_result(question(self._core))
            except BaseException as error:
                answer.set_exception(as_fault(error))
                raise

        if not self._send(respond):
            raise RuntimeError(SHUT_DOWN)
        self._clock.wait(answer)
        return answer.result()

    def end_program(self, program: str) -> None:
        self._send(lambda: self._core.end_program(program))

    def stats(self) -> dict[str, int]:
        return self.ask(lambda core: core.stats())

    def flush_cache(self) -> None:
        self.ask(lambda core: core.flush_cache())

    def record_timeline(self, demand: Demand) -> Callable[[], list[Span]]:
        self.ask(lambda core: core.recorder.start(demand, core.stats))
        return lambda: self.ask(lambda core: core.recorder.stop())

    def stop(self) -> None:
        """Fail the unfinished calls, and wait for the thread to end."""
        with self._lock:
            self._send(None)
            self._stopped = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _send(self, command: Callable[[], None] | None) -> bool:
        with self._lock:
            if not self._stopped:
                self._booking = self._booking or self._clock.book_engine_turn()
                self._commands.put(command)
            return not self._stopped

    def _add_late(self, waiting: list[Call], _: object) -> None:
        call = waiting.pop()
        if not self._send(partial(self._add, [call])):
            call.settle(error=RuntimeError(SHUT_DOWN))

    def _on_done(self, request: Request[Any], future: Future[Any]) -> None:
        if future.cancelled():
            self._send(partial(self._abort, request))
            if request.compiling:
                request.compiling.cancel()

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        while True:
            commands = [self._commands.get()] if self._core.is_idle else []
            with self._clock.engine_turn(self._booking):
                while not self._commands.empty():
                    commands.append(self._commands.get())
                for command in [*commands, self._step]:
                    if command is None:
                        self._fail_all(RuntimeError(SHUT_DOWN))
                        del self._core  # Frees the weights and the pool, though the engine object lives on.
                        return
                    try:
                        command()
                    except BaseException as error:  # Even a policy's SystemExit must not end the thread.
                        self._log(error)
                        self._fail_all(as_fault(error))
                with self._lock:
                    is_idle = self._core.is_idle and self._commands.empty()
                    self._booking = None if is_idle else self._clock.book_engine_turn()

    def _add(self, calls: Sequence[Call]) -> None:
        self._calls |= {call.request: call for call in calls}
        for call in calls:
            (self._abort if call.future.cancelled() else self._core.add_request)(call.request)

    def _step(self) -> None:
        for request, is_finished, reply, error in self._core.step():
            if is_finished and (call := self._calls.pop(request, None)):
                call.settle(reply, error)
            elif (call := self._calls.get(request)) and call.on_progress:
                try:
                    call.on_progress(reply)
                except BaseException as failure:  # The other calls go on.
                    self._abort(request, failure if isinstance(failure, Exception) else as_fault(failure))

    def _abort(self, request: Request[Any], error: Exception | None = None) -> None:
        self._core.abort(request)
        if call := self._calls.pop(request, None):
            call.settle(error=error)

    def _log(self, error: BaseException) -> None:
        """A result keeps only an error's text, and whoever wrote a policy needs its traceback."""
        if repr(error) != self._last_logged:
            self._last_logged = repr(error)
            logging.getLogger(__name__).error(
                "A step failed, and with it all calls in flight.", exc_info=error
            )

    def _fail_all(self, error: BaseException) -> None:
        calls, self._calls = self._calls, {}
        self._core.reset()
        for call in calls.values():
            call.settle(error=error)
