"""By how much one system is faster than another, from rounds that they ran in turn."""

import math
import statistics

from scipy.special import stdtr, stdtrit  # Student's t. scipy.stats would take a second to import.

CONFIDENCE = 0.95


class Ratio:
    """The geometric mean over the rounds that both ran, with Student's interval for it."""

    def __init__(self, first: list[float], second: list[float]) -> None:
        logs = [math.log(a / b) for a, b in zip(first, second, strict=False)]
        self.rounds, mean = len(logs), statistics.fmean(logs)
        self.factor = math.exp(mean)
        self.interval: tuple[float, float] | None = None
        self.p_value = 1.0
        """The chance of so large a factor if the first is no faster."""
        if self.rounds > 1:
            error = statistics.stdev(logs) / math.sqrt(self.rounds)
            margin = stdtrit(self.rounds - 1, (1 + CONFIDENCE) / 2) * error
            self.interval = math.exp(mean - margin), math.exp(mean + margin)
            self.p_value = float(stdtr(self.rounds - 1, -mean / max(error, 1e-12)))
