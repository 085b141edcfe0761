"""A time to live across a tool call, after Continuum (Li et al., 2025).

A program that is evicted while its tool runs must compute its context again, and queue for the room.
"""

import math
from collections import deque
from statistics import fmean

from cachetools import FIFOCache

from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.policies.base import MAX_TRACKED
from sglang_repro.runtime.policies.eviction.basic import LeastRecentlyUsed
from sglang_repro.runtime.scheduling.sequence import TokenSequence

KEPT_DURATIONS = 100


class TimeToLive(LeastRecentlyUsed):
    """Holds a program's context after each call, for the time that gains most: the chance that the tool has
    answered by then, times the seconds that a hit saves, less the seconds held. `seconds` fixes it instead.

    The hint `tool` names what the program waits for next, so that each tool's durations are kept apart.
    """

    def __init__(self, seconds: float | None = None, prefill_tokens_per_s: float = 5000) -> None:
        if (seconds or 0) < 0 or prefill_tokens_per_s <= 0:
            raise ValueError("seconds must be at least 0, and prefill_tokens_per_s above 0")
        self._seconds, self._prefill_rate = seconds, prefill_tokens_per_s

    def on_reset(self) -> None:
        self._away: FIFOCache[str, tuple[str, float]] = FIFOCache(MAX_TRACKED)  # Which tool, and since when.
        self._held: FIFOCache[str, tuple[Node, float]] = FIFOCache(MAX_TRACKED)  # What, and until when.
        self._durations: FIFOCache[str, deque[float]] = FIFOCache(MAX_TRACKED)
        self._queueing: deque[float] = deque([0.0], maxlen=KEPT_DURATIONS)

    def on_arrival(self, sequence: TokenSequence) -> None:
        if (program := sequence.origin.program) is None or program not in self._away:
            return
        tool, since = self._away.pop(program)
        self._durations.setdefault(tool, deque(maxlen=KEPT_DURATIONS)).append(self.now() - since)
        if (held := self._held.pop(program, None)) and self.now() <= held[1]:  # It is back in time.
            self.hold(program, held[0], math.inf)

    def on_admit(self, sequence: TokenSequence) -> None:
        self.release(sequence.origin.program)
        if sequence.origin.turn and 2 * sequence.computed < sequence.prompt_length:  # It had been evicted.
            self._queueing.append(self.now() - sequence.arrival_time)

    def on_finish(self, sequence: TokenSequence) -> None:
        if (program := sequence.origin.program) is None:
            return
        self.release(program)
        while self._held and self._held[oldest := next(iter(self._held))][1] < self.now():
            del self._held[oldest]
        tool = str(sequence.origin.hints.get("tool"))
        self._away[program] = tool, self.now()
        saved = fmean(self._queueing) + sequence.computed / self._prefill_rate
        seconds = self._best_seconds(tool, saved) if self._seconds is None else self._seconds
        if sequence.node is not None and seconds:
            self._held[program] = sequence.node, self.now() + seconds
            self.hold(program, sequence.node, seconds)

    def on_program_end(self, program: str) -> None:
        self._away.pop(program, None)
        self._held.pop(program, None)
        self.release(program)

    def _best_seconds(self, tool: str, saved: float) -> float:
        durations = sorted(self._durations.get(tool, ()))
        if not durations:  # The best time, if they were exponential with a mean of one second.
            return math.log(max(saved, 1))
        gains = ((saved * rank / len(durations) - wait, wait) for rank, wait in enumerate(durations, 1))
        gain, wait = max(gains)
        return wait * 1.001 if gain > 0 else 0  # Rounding must not make a tool of fixed duration late.
