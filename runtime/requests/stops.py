"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress


class StopScanner:
    """With `may_end`, a stop counts only if the text before it passes that test."""

    def __init__(self, stops: Sequence[str], may_end: Callable[[str], bool] | None = None) -> None:
        self._stops, self._may_end = stops, may_end
        self.text = ""
        """What is certain to precede any stop. It only grows."""
        self._held = ""
        self._is_shown: list[bool] = []
        """For each character that is held."""
        self.matched: str | None = None

    def add(self, piece: str, *, is_shown: bool = True) -> None:
        """A special token's spelling can be part of a stop, but never of the text."""
        self._held += piece
        self._is_shown += [is_shown] * len(piece)
        window = self._held
        for start, stop in sorted((at, one) for one in self._stops for at in _places(one, window)):
            if self._may_end is None or self._may_end(self.text + window[:start]):
                self._release(start)
                self._held, self.matched = "", stop
                return
        may_start = (
            at for at in range(len(window)) if any(one.startswith(window[at:]) for one in self._stops)
        )
        self._release(next(may_start, len(window)))

    def finish(self) -> None:
        """No more will come, so what looked like the start of a stop was not one."""
        self._release(len(self._held))

    def _release(self, count: int) -> None:
        self.text += "".join(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]


def _places(stop: str, text: str) -> Iterator[int]:
    at = -1
    while (at := text.find(stop, at + 1)) >= 0:
        yield at
