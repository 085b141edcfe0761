"""Adds up the time spent in an object's methods, for claims about overhead."""

import time
from collections.abc import Callable, Iterable
from typing import Any


class Stopwatch:
    """For one thread. A timed method that calls another is counted once."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._running = False

    def watch(self, owner: object, methods: Iterable[str]) -> None:
        for name in methods:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._running:
                return method(*args, **kwargs)
            self._running, started = True, time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                self._running = False
                self.seconds += time.perf_counter() - started

        return timed
