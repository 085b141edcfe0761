"""Virtual time: it jumps from one event to the next, so a run repeats exactly and an hour takes no hour."""

import heapq
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

from sglang_repro.runtime.core.lockstep import LockstepClock, Ticket


class VirtualClock(LockstepClock):
    """Only forward passes and pauses take time."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: dict[str, None] = {}  # An ordered set.

    def now(self) -> float:
        return self._time

    def work_for(self, seconds: float) -> None:
        self.work_until(self._time + seconds)

    def work_until(self, end: float, ticket: Ticket | None = None) -> None:
        """For an engine, in its turn. Meanwhile programs wake, and other engines step."""
        with self._lock:
            if not (self._programs or self._engines or (self._alarms and self._alarms[0][0] <= end)):
                self._time = end
                return
            heapq.heappush(self._alarms, (end, next(self._numbers), ticket := ticket or Ticket(), end))
            self._call_next()
        ticket.wait()

    def bring_forward(self, ticket: Ticket, end: float) -> None:
        """Ends sooner the work that waits on this ticket, if that is not over."""
        with self._lock:
            self._alarms = [(min(end, one[0]), *one[1:]) if one[2] is ticket else one for one in self._alarms]
            heapq.heapify(self._alarms)

    @contextmanager
    def program_turn(self) -> Iterator[None]:
        """A caller's own thread takes turns too, or time would run on between two of its statements."""
        is_visitor, ticket = not getattr(self._this_thread, "takes_turns", False), Ticket()
        if is_visitor:
            self._line_up(self._programs, ticket)
        profiler = sys.getprofile()
        with self._holding(ticket) if is_visitor else nullcontext():
            if profiler is None:
                sys.setprofile(self._notice_sleep)
            try:
                yield
            finally:
                if profiler is None:
                    sys.setprofile(None)

    def _notice_sleep(self, frame: FrameType, event: str, called: object) -> None:
        if called is time.sleep and event == "c_call":
            place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
            text = f"time.sleep ({place}) takes no simulated time; write `s += sgl.pause(seconds)`."
            if text not in self.warnings:
                self.warnings[text] = None
                warnings.warn(text, stacklevel=2)
