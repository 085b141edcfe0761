"""The engine's thread. Only it touches the core; other threads send it commands."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, TypeVar

from sglang_repro.protocol import Clock
from sglang_repro.runtime.calls.base import Call
from sglang_repro.runtime.core import EngineCore, fail

T = TypeVar("T")

SHUT_DOWN = "the engine has been shut down"


class Executor(Protocol):
    """Where an engine's calls go: its own thread, or replicas."""

    def submit(self, calls: Sequence[Call[Any]]) -> None: ...

    def stats(self) -> dict[str, int]: ...

    def flush_cache(self) -> None: ...

    def stop(self) -> None: ...


class EngineLoop:
    def __init__(self, core: EngineCore, clock: Clock) -> None:
        self._core = core
        self._clock = clock
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Reentrant, because the garbage collector may stop the loop or cancel a call at any point.
        self._lock = threading.RLock()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, calls: Sequence[Call[Any]]) -> None:
        """The calls that are ready arrive between the same two steps, and the others when they are."""
        ready = dict.fromkeys(call for call in calls if call.ready.done())
        if not self._send(partial(self._add, list(ready))):
            raise RuntimeError(SHUT_DOWN)
        for call in calls:
            call.future.add_done_callback(partial(self._on_done, call))
            if call not in ready:
                self._add_when_ready(call)

    def ask(self, question: Callable[[EngineCore], T]) -> T:
        """Run a function between two steps, after every command sent before it."""
        if threading.current_thread() is self._thread:
            return question(self._core)
        answer: Future[T] = Future()

        def respond() -> None:
            try:
                answer.set_result(question(self._core))
            except Exception as error:
                answer.set_exception(error)
                raise

        if not self._send(respond):
            raise RuntimeError(SHUT_DOWN)
        self._clock.wait(answer)
        return answer.result()

    def stats(self) -> dict[str, int]:
        return self.ask(EngineCore.stats)

    def flush_cache(self) -> None:
        self.ask(EngineCore.flush_cache)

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
                self._commands.put(command)
            return not self._stopped

    def _add(self, calls: Sequence[Call[Any]]) -> None:
        for call in calls:
            self._core.add(call)

    def _add_when_ready(self, call: Call[Any]) -> None:
        waiting = [call]  # A future keeps its callbacks, and the compiler's cache keeps the future.

        def add(_: object) -> None:
            call = waiting.pop()
            if not self._send(partial(self._add, [call])):
                fail(call, RuntimeError(SHUT_DOWN))

        call.ready.add_done_callback(add)

    def _on_done(self, call: Call[Any], future: Future[Any]) -> None:
        if future.cancelled():
            self._send(partial(self._core.cancel, call))

    def _run(self) -> None:
        while True:
            commands = [self._commands.get()] if self._core.idle else []
            with self._clock.engine_turn():
                while not self._commands.empty():
                    commands.append(self._commands.get())
                for command in [*commands, self._core.step]:
                    if command is None:
                        self._core.fail_all(RuntimeError(SHUT_DOWN))
                        del self._core  # Frees the weights and the pool, though the engine object lives on.
                        return
                    try:
                        command()
                    except Exception as error:
                        self._core.fail_all(error)
