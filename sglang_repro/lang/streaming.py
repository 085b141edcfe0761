"""Lets readers follow a state's text while it grows. A slow reader gets larger pieces, not a backlog."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from sglang_repro.lang.interpreter import Variable
from sglang_repro.lang.reasoning import THOUGHT
from sglang_repro.lang.transcript import added_text


@dataclass
class Slot:
    """A variable that may still be in the making."""

    result: Future[Any] = field(default_factory=Future)
    so_far: Variable = field(default=Variable(""))
    thought_of: "Slot | None" = None
    """If the variable is a call's thinking: that call."""

    def current(self) -> Variable:
        return self.so_far if self.thought_of is None else thought_in(self.thought_of.so_far)


def thought_in(output: Variable) -> Variable:
    """A call's thinking, or a list with each sample's."""
    if isinstance(metas := output.meta_info, list):
        return Variable([meta[THOUGHT] for meta in metas], metas)
    return Variable(metas.get(THOUGHT, ""), metas)


class LiveText:
    def __init__(self) -> None:
        self.text = ""
        self._lock = threading.Lock()
        self._news: Future[None] | None = None

    def publish(self, slot: Slot, text: str, so_far: Variable) -> None:
        self.text, slot.so_far = text, so_far
        self.announce()

    def announce(self, _: object = None) -> None:
        with self._lock:
            news, self._news = self._news, None
        if news is not None:
            news.set_result(None)

    def news(self) -> Future[None]:
        """Finishes at the next change. Take it before looking, so that none is missed."""
        with self._lock:
            if self._news is None:
                self._news = Future()
                self._news.set_running_or_notify_cancel()  # Readers share it, so none may cancel it.
            return self._news


def follow(
    live: LiveText, end: Future[Any], so_far: Callable[[], Variable], final: Callable[[], Variable]
) -> Iterator[Future[None] | Variable]:
    """New pieces of a text, and between them the futures to wait for."""
    end.add_done_callback(live.announce)
    sent = ""
    while True:
        news, is_over = live.news(), end.done()
        current = final() if is_over else so_far()
        text = format(current.value)
        yield Variable(added_text(sent, text), current.meta_info)
        if is_over:
            return
        sent = text
        yield news
