"""A clock under which a run does the same work every time."""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from sglang_repro.protocol import Clock, resolve

Ticket = threading.Event


class LockstepClock(Clock):
    """One thread runs at a time, programs in the order that they became ready, and the engine only once
    every program waits. Batches then depend on the programs alone, not on the operating system's timing.

    So a pause lasts until the engine has run out of work, if that is later than its own end.
    A program must not block on another one by other means than this clock, or both will wait for ever.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may stop an engine at any point.
        self._programs: deque[Ticket] = deque()
        self._engines: deque[Ticket] = deque()
        self._taken = False
        self._this_thread = threading.local()
        # Alarms ring in the order of this time, which moves only when nobody wants a turn.
        self._time = 0.0
        self._alarms: list[tuple[float, int, Ticket | Future[None], float]] = []
        self._numbers = itertools.count()

    def sleep(self, seconds: float) -> None:
        self.wait(self.after(seconds))

    def after(self, seconds: float) -> Future[None]:
        over: Future[None] = Future()
        with self._lock:
            alarm = self._time + seconds, next(self._numbers), over, self.now() + seconds
            heapq.heappush(self._alarms, alarm)
            if not self._taken:
                self._call_next()
        return over

    def start(self, workers: Sequence[Callable[[], None]]) -> None:
        self._line_up(self._programs, *map(self._spawn, workers))

    def wait(self, future: Future[Any]) -> None:
        if future.done():
            return
        if not getattr(self._this_thread, "takes_turns", False):
            super().wait(future)
            return
        ticket, woken = Ticket(), Future[None]()
        woken.add_done_callback(lambda _: self._line_up(self._programs, ticket))
        future.add_done_callback(lambda _: resolve(woken, None))
        self._end_turn()
        try:
            ticket.wait()
        finally:  # After Ctrl-C too, it goes on only in its turn.
            resolve(woken, None)
            ticket.wait()

    def book_engine_turn(self) -> Ticket:
        self._line_up(self._engines, ticket := Ticket())
        return ticket

    @contextmanager
    def engine_turn(self, booking: Ticket | None = None) -> Iterator[None]:
        (booking or self.book_engine_turn()).wait()
        try:
            with super().engine_turn():
                yield
        finally:
            self._end_turn()

    def _carry_on(self, leaving: deque[Future[None]]) -> None:
        """Resolve these futures in order, on a thread that runs before the programs that this step woke."""
        if leaving:
            ticket = self._spawn(partial(self._finish, leaving))
            with self._lock:
                self._programs.appendleft(ticket)

    def _spawn(self, worker: Callable[[], None]) -> Ticket:
        def work() -> None:
            with self._holding(ticket):
                worker()

        ticket = Ticket()
        super().start([work])
        return ticket

    @contextmanager
    def _holding(self, ticket: Ticket) -> Iterator[None]:
        self._this_thread.takes_turns = True
        try:
            ticket.wait()
            yield
        finally:
            self._this_thread.takes_turns = False
            self._end_turn()

    def _ring(self, over: Future[None], not_before: float) -> None:
        with suppress(Exception):  # It times out, unless it is cancelled first.
            over.result(max(0.0, not_before - self.now()))
        resolve(over, None)

    def _line_up(self, line: deque[Ticket], *tickets: Ticket) -> None:
        with self._lock:
            line.extend(tickets)
            if not self._taken:
                self._call_next()

    def _end_turn(self) -> None:
        with self._lock:
            self._call_next()

    def _call_next(self) -> None:
        self._taken = True
        while self._alarms and not self._programs and (self._alarms[0][0] <= self._time or not self._engines):
            due, _, sleeper, not_before = heapq.heappop(self._alarms)
            if isinstance(sleeper, Future):
                if sleeper.done():
                    continue
                sleeper = self._spawn(partial(self._ring, sleeper, not_before))
            self._time = due
            self._programs.append(sleeper)
        if line := self._programs or self._engines:
            line.popleft().set()
        else:
            self._taken = False
