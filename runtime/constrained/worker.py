"""A process in which to compile what a user sent. This file is also its script.

A short pattern or schema can take the libraries hours, gigabytes or all of the stack, and they cannot be
interrupted. A process can: the system ends it when its CPU time is up.
"""

import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

CPU_SECONDS = 1.0
MEMORY_BYTES = 256 * 2**20
STACK_BYTES = 8 * 2**20


class TooLarge(ValueError):
    pass


class TooSlow(TooLarge):
    pass


class Worker:
    """For one thread. The process stays between calls, since starting it takes longer than most of them."""

    def __init__(self) -> None:
        self.share = 1.0
        """How much of its time limit a call gets."""
        self.is_wanted: Callable[[], bool] = lambda: True
        self.stop: Callable[[], object] = lambda: None
        self._process: Any = None

    def start(self) -> None:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            # In a session of its own, so that Ctrl-C goes to the user's program alone.
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self.stop = weakref.finalize(self, _end, self._process)

    def run(self, kind: str, function: Callable[[str], T], text: str, seconds: float = CPU_SECONDS) -> T:
        self.start()
        process = self._process
        try:
            pickle.dump((function, text, seconds * self.share), process.stdin)
            process.stdin.flush()
            answer = select.poll()
            answer.register(process.stdout)
            while not answer.poll(20):
                if not self.is_wanted():
                    self.stop()
                    raise CancelledError
            outcome: T | Exception = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise _cause_of_death(kind, process.wait(), seconds) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def thread_with_stack(size: int) -> ThreadPoolExecutor:
    """The default size depends on the platform and on `ulimit`."""
    thread, usual = ThreadPoolExecutor(1, "compiler"), threading.stack_size(size)
    try:
        thread.submit(int)  # Starts it.
    finally:
        threading.stack_size(usual)
    return thread


def _end(process: Any) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _cause_of_death(kind: str, status: int, seconds: float) -> Exception:
    match -status:
        case signal.SIGPROF:
            return TooSlow(f"the {kind} takes over {seconds:g} s of CPU time to compile")
        case signal.SIGABRT:  # What Rust does when it is refused memory.
            return TooLarge(f"the {kind} takes over {MEMORY_BYTES >> 20} MB to compile")
        case signal.SIGSEGV | signal.SIGBUS:
            return ValueError(f"the {kind} is nested too deeply: it overflowed the compiler's stack")
    return RuntimeError(f"the process that was compiling the {kind} died, with status {status}")


def _serve() -> None:
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, text, seconds = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            outcome = function(text)
        except MemoryError:
            signal.raise_signal(signal.SIGABRT)
        except Exception as error:
            outcome = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(outcome, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    # Bare packages: their `__init__` files would take most of the start-up.
    for name, folder in zip(
        ("sglang_repro.runtime", "sglang_repro"), Path(__file__).parents[1:], strict=False
    ):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit, and a stricter one may be set already.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    thread_with_stack(STACK_BYTES).submit(_serve).result()
