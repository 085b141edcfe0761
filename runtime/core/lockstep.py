"""A clock under which a run does the same work every time."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from sglang_repro.protocol import Clock

Ticket = threading.Event


class LockstepClock(Clock):
    """One thread runs at a time, programs in the order that they became ready, and the engine only once
    every program waits. Batches then depend on the programs alone, not on the operating system's timing.

    A program must not block on another one by other means than this clock, or both will wait for ever.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._programs: deque[Ticket] = deque()
        self._engines: deque[Ticket] = deque()
        self._taken = False
        self._this_thread = threading.local()

    def start(self, workers: Sequence[Callable[[], None]]) -> None:
        tickets = [Ticket() for _ in workers]
        super().start([partial(self._work, *pair) for pair in zip(tickets, workers, strict=True)])
        self._line_up(self._programs, *tickets)

    def wait(self, future: Future[Any]) -> None:
        if future.done():
            return
        if not getattr(self._this_thread, "takes_turns", False):
            super().wait(future)
            return
        ticket = Ticket()
        future.add_done_callback(lambda _: self._line_up(self._programs, ticket))
        self._end_turn()
        ticket.wait()

    @contextmanager
    def engine_turn(self) -> Iterator[None]:
        ticket = Ticket()
        self._line_up(self._engines, ticket)
        ticket.wait()
        try:
            with super().engine_turn():
                yield
        finally:
            self._end_turn()

    def _carry_on(self, leaving: deque[Future[None]]) -> None:
        """In order, and before the programs that this step woke."""
        if leaving:
            ticket = Ticket()
            super().start([partial(self._work, ticket, partial(self._finish, leaving))])
            with self._lock:
                self._programs.appendleft(ticket)

    def _work(self, ticket: Ticket, worker: Callable[[], None]) -> None:
        self._this_thread.takes_turns = True
        ticket.wait()
        try:
            worker()
        finally:
            self._end_turn()

    def _line_up(self, line: deque[Ticket], *tickets: Ticket) -> None:
        with self._lock:
            line.extend(tickets)
            if not self._taken:
                self._call_next()

    def _end_turn(self) -> None:
        with self._lock:
            self._call_next()

    def _call_next(self) -> None:
        line = self._programs or self._engines
        self._taken = bool(line)
        if line:
            line.popleft().set()
