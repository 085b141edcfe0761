"""Passages that recur in another order, as a retriever returns them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

from sglang_repro.traffic.miss_causes.cause import RequestCause
from sglang_repro.traffic.requests import Request

# A line of this many characters may be a passage. Only so many are remembered.
PASSAGE, MOST_LINES = 60, 50_000
NUMBER = "\0"
_LABEL = re.compile(r"(\n[^\d\n]{0,24}+)(\d\d?)(?!\d)")
_JSON_KEY = re.compile(r'\s*"[^"]*"\s*:')


class PassageOrder:
    def __init__(self) -> None:
        self._last_in: dict[int, tuple[int, ...]] = {}
        """For each long line, the lines of the last text that had it."""
        self._moved: set[int] = set()
        self._margins: dict[str, tuple[int, int]] = {}
        """For each role, how many lines at the start and at the end of its texts have never moved."""

    def causes(self) -> Iterator[RequestCause]:
        if self._moved:
            summary = "The same passages come in another order"
            yield RequestCause("reordered_passages", summary, "sort the passages", lambda: self._sorted)

    def observe(self, request: Request) -> None:
        said = [
            turn
            for turn in request.messages[:1] + request.messages[1:][-2:]
            if turn["role"] in ("system", "user")
        ]
        for role, text in [("", request.prompt), *((turn["role"], turn["content"]) for turn in said)]:
            if text.count("\n") and len(text) > 2 * PASSAGE:
                self._compare(role, _unnumbered(text).split("\n"))

    def _compare(self, role: str, lines: list[str]) -> None:
        own = tuple(map(hash, lines))
        long = {
            key
            for key, line in zip(own, lines, strict=True)
            if len(line) >= PASSAGE and not _JSON_KEY.match(line)
        }
        others = Counter(id(self._last_in[key]) for key in long if key in self._last_in)
        texts = {id(self._last_in[key]): self._last_in[key] for key in long if key in self._last_in}
        for other in (texts[name] for name, shared in others.most_common(2) if shared > 1):
            if _among(own, other) == _among(other, own):
                continue
            once = _single(own) & _single(other)
            orders = _among(own, once), _among(other, once)
            moved = {a for a, b in zip(*orders, strict=True) if a != b}
            if len(moved & long) > 1:
                places = [at for at, key in enumerate(own) if key in moved]
                head, tail = self._margins.get(role, (len(own), len(own)))
                self._margins[role] = min(head, places[0]), min(tail, len(own) - 1 - places[-1])
                self._moved |= moved & long
        if len(self._last_in) > MOST_LINES:
            self._last_in.clear()
        self._last_in |= dict.fromkeys(long, own)

    def _sorted(self, request: Request) -> Request:
        messages = tuple(
            {**turn, "content": self._in_order(turn["role"], turn["content"])} for turn in request.messages
        )
        prompt = self._in_order("", request.prompt)
        is_same = (prompt, messages) == (request.prompt, request.messages)
        return request if is_same else replace(request, prompt=prompt, messages=messages)

    def _in_order(self, role: str, text: str) -> str:
        lines = _unnumbered(text).split("\n") if role in self._margins else []
        if self._moved.isdisjoint(map(hash, lines)):
            return text
        begin, end = self._margins[role][0], len(lines) - self._margins[role][1]
        frames = {line for line in lines[begin:end] if line.strip() and lines.count(line) > 1}
        while begin and lines[begin - 1] in frames:  # Such as a tag around each passage.
            begin -= 1
        while end < len(lines) and lines[end] in frames:
            end += 1
        if begin >= end:
            return text
        body = "\n".join(lines[begin:end])
        gap = "\n\n" if "\n\n" in body else "\n"
        opening = re.escape(lines[begin] + "\n") if lines[begin] in frames else ""
        body = gap.join(sorted(re.split(f"{gap}(?={opening})", body)))
        numbers = count(1)
        return re.sub(NUMBER, lambda _: str(next(numbers)), "\n".join([*lines[:begin], body, *lines[end:]]))


def _among(keys: Iterable[int], others: Iterable[int]) -> list[int]:
    return list(filter(set(others).__contains__, keys))


def _single(keys: Iterable[int]) -> set[int]:
    return {key for key, times in Counter(keys).items() if times == 1}


def _unnumbered(text: str) -> str:
    """Numbers that count the passages, as in `[1]` or `Document 2:`, belong to their places."""
    numbers: dict[str, list[int]] = {}
    for stem, number in _LABEL.findall(f"\n{text}"):
        numbers.setdefault(stem, []).append(int(number))
    counting = {
        s for s, ns in numbers.items() if len(ns) > 1 and ns[0] < 2 and ns == [*range(ns[0], ns[0] + len(ns))]
    }
    if not counting:
        return text
    return _LABEL.sub(lambda label: label[1] + NUMBER if label[1] in counting else label[0], f"\n{text}")[1:]
