"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.text = ""
        """What is certain to precede any stop. It only grows."""
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str) -> None:
        window = self._held + piece
        found = [(start, stop) for stop in self._stops if (start := window.find(stop)) >= 0]
        if found:
            start, self.matched = min(found)
            self.text, self._held = self.text + window[:start], ""
            return
        certain = next(
            (at for at in range(len(window)) if any(stop.startswith(window[at:]) for stop in self._stops)),
            len(window),
        )
        self.text, self._held = self.text + window[:certain], window[certain:]

    def finish(self) -> None:
        """No more will come, so what looked like the start of a stop was not one."""
        self.text, self._held = self.text + self._held, ""
