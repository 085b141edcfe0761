"""Which cell a sweep is at, and the time left. It writes a line between rounds, when nothing is timed."""

import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.measure.measurement import CUT_AT
from sglang_repro.results.folder import finished_result


class Countdown:
    """Cells' times differ a hundredfold, so each is estimated from its own rounds, once it has had one."""

    def __init__(self, cells: Mapping[Path, RunConfig]) -> None:
        self._numbers, self._total = {path: n for n, path in enumerate(cells, 1)}, len(cells)
        self._open = {path: config for path, config in cells.items() if not finished_result(path)}
        self._rounds_s: dict[Path, list[float]] = {}
        self._by_system: dict[str, list[float]] = {}

    def add_companion(self, path: Path, config: RunConfig, of: Path) -> None:
        """A companion is known only once the data is loaded. It shares the number of the cell `of`."""
        self._numbers[path], self._open[path] = self._numbers[of], config

    def announce(self, path: Path) -> None:
        cell = f"cell {self._numbers[path]} of {self._total}"
        turn = f"round {len(self._rounds_s.get(path, ())) + 1} of {self._open[path].repeats}"
        print(f"{cell}, {turn}: {path.name} ({self._time_left()})", file=sys.stderr)

    def record(self, path: Path, seconds: float) -> None:
        self._rounds_s.setdefault(path, []).append(seconds)
        self._by_system.setdefault(self._open[path].label, []).append(seconds)

    def close(self, path: Path) -> None:
        self._open.pop(path, None)

    def _time_left(self) -> str:
        if not self._rounds_s:
            return "time left not known yet"
        seconds = sum(map(self._seconds_left, self._open))
        amount = f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
        guesses = len(self._open.keys() - self._rounds_s.keys())
        return f"about {amount} left" + f", guessing for {guesses} not yet run" * bool(guesses)

    def _seconds_left(self, path: Path) -> float:
        config, own = self._open[path], self._rounds_s.get(path, [])
        pace = fmean(own or self._by_system.get(config.label) or map(fmean, self._rounds_s.values()))
        rounds = config.repeats
        if config.time_cap:
            pace = min(pace, CUT_AT * config.time_cap)
            rounds = min(rounds, int(config.time_cap // pace))
        return pace * max(rounds - len(own), 1)
