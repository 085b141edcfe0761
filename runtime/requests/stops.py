"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Callable, Iterator, Sequence


class StopScanner:
    """With `may_end`, a stop counts only if the text before it passes that test."""

    def __init__(self, stops: Sequence[str], may_end: Callable[[str], bool] | None = None) -> None:
        self._stops, self._may_end = stops, may_end
        self.text = ""
        """What is certain to precede any stop. It only grows."""
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str) -> None:
        window = self._held + piece
        for start, stop in sorted((at, one) for one in self._stops for at in _places(one, window)):
            if self._may_end is None or self._may_end(self.text + window[:start]):
                self.text, self._held, self.matched = self.text + window[:start], "", stop
                return
        certain = next(
            (at for at in range(len(window)) if any(stop.startswith(window[at:]) for stop in self._stops)),
            len(window),
        )
        self.text, self._held = self.text + window[:certain], window[certain:]

    def finish(self) -> None:
        """No more will come, so what looked like the start of a stop was not one."""
        self.text, self._held = self.text + self._held, ""


def _places(stop: str, text: str) -> Iterator[int]:
    at = -1
    while (at := text.find(stop, at + 1)) >= 0:
        yield at
