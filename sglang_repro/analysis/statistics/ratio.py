"""By how much one system is faster than another, from rounds that they ran in turn."""

import math
import statistics
from collections.abc import Mapping
from typing import Self

import scipy  # Loads `special` on first use. Its stdtr is Student's t; `stats` takes a second to import.

CONFIDENCE = 0.95


class Ratio:
    """The geometric mean over the rounds that both ran, with Student's interval for it."""

    def __init__(self, first: list[float], second: list[float]) -> None:
        logs = [math.log(a / b) for a, b in zip(first, second, strict=True)]
        self.rounds, self._mean = len(logs), statistics.fmean(logs)
        self.factor = math.exp(self._mean)
        self._error = statistics.stdev(logs) / math.sqrt(self.rounds) if self.rounds > 1 else math.inf

    @classmethod
    def of_rounds(cls, first: Mapping[int, float], second: Mapping[int, float]) -> Self:
        """Each has its figures under their rounds' numbers. With no round in common, it has no interval."""
        if both := sorted(first.keys() & second.keys()):
            return cls([first[n] for n in both], [second[n] for n in both])
        return cls(*([statistics.geometric_mean(one.values())] for one in (first, second)))

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.rounds < 2:
            return None
        margin = scipy.special.stdtrit(self.rounds - 1, (1 + CONFIDENCE) / 2) * self._error
        return math.exp(self._mean - margin), math.exp(self._mean + margin)

    @property
    def p_value(self) -> float:
        """The chance of so large a factor if the first is no faster."""
        return float(scipy.special.stdtr(self.rounds - 1, -self._mean / max(self._error, 1e-12)))
