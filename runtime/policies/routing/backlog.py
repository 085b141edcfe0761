"""Learns from first tokens how long prefill takes, and so how long each replica's queue will."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from sglang_repro.runtime.policies.routing.base import RoutedCall

# The fit is to the latest samples. It is made again each time that their count doubles, and then this often.
SAMPLES, REFIT_EVERY = 1024, 256
# Of a fixed time, the tokens, and the pairs of tokens that attend: the first of these sets that fits is used.
TERMS = ([0, 1, 2], [0, 1], [1, 2], [1])


@dataclass(frozen=True, slots=True)
class Work:
    tokens: int = 0
    pairs: int = 0

    @classmethod
    def of(cls, length: int, cached: int) -> "Work":
        return cls(length - cached, (length * length - cached * cached) // 2)

    def plus(self, other: "Work", times: int = 1) -> "Work":
        return Work(self.tokens + times * other.tokens, self.pairs + times * other.pairs)


@dataclass(slots=True)
class _Queue:
    since: float = 0.0
    """When it began on what is left: at its last first token, or when it was last idle."""
    left: Work = Work()
    done: Work = Work()
    calls: dict[RoutedCall, tuple[Work, float, Work]] = field(default_factory=dict)
    """Each one's work, and `since` and `done` as it found them."""


class Backlogs:
    """Until its first fit it knows no speed, and takes a token for a second."""

    def __init__(self) -> None:
        self._queues: defaultdict[int, _Queue] = defaultdict(_Queue)
        self._samples: deque[tuple[float, int, int, float]] = deque(maxlen=SAMPLES)
        self._fixed_s, self.token_s, self._pair_s = 0.0, 1.0, 0.0
        self._count, self._is_fitted = 0, False

    def seconds(self, work: Work) -> float:
        return self.token_s * work.tokens + self._pair_s * work.pairs

    def waiting(self, replica: int) -> int:
        return len(self._queues[replica].calls)

    def wait_s(self, replica: int, now: float) -> float:
        """A queue that is overdue is held up by something else, and is given as long again."""
        if not (queue := self._queues[replica]).calls:
            return 0.0
        left_s = self.seconds(queue.left) - (now - queue.since) * self._is_fitted
        return max(0.0, left_s, -left_s - self._fixed_s)  # The fixed time is the same on any replica.

    def add(self, call: RoutedCall, replica: int, work: Work) -> None:
        if not (queue := self._queues[replica]).calls:
            queue.since = call.sent_at
        queue.calls[call], queue.left = (work, queue.since, queue.done), queue.left.plus(work)

    def remove(self, call: RoutedCall) -> None:
        """At a call's first token, or else its end. The work done while it waited is a sample for the fit."""
        queue = self._queues[call.replica]
        if call not in queue.calls:
            return
        work, began_at, done_before = queue.calls.pop(call)
        queue.left = queue.left.plus(work, -1)
        if call.first_token_at is not None:
            queue.since, queue.done = call.first_token_at, queue.done.plus(work)
            if (seconds := queue.since - began_at) > 0:
                self._learn(queue.done.plus(done_before, -1), seconds)

    def _learn(self, work: Work, seconds: float) -> None:
        self._samples.append((1, work.tokens, work.pairs, seconds))
        self._count += 1
        if self._count.bit_count() > 1 and self._count % REFIT_EVERY:
            return
        table = np.array(self._samples, float)
        table /= np.sqrt(table[:, -1:])  # A long wait varies more.
        scale = table.max(axis=0).clip(min=1e-12)
        for terms in (terms for terms in TERMS if len(table) >= 2 ** len(terms)):
            fitted = np.zeros(3)
            fitted[terms] = np.linalg.lstsq((table / scale)[:, terms], table[:, -1])[0] / scale[terms]
            if (fitted[terms] > 0).all():
                (self._fixed_s, self.token_s, self._pair_s), self._is_fitted = fitted.tolist(), True
                return
