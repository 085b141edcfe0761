"""What an agent does to turns that it has sent: it drops them, trims them, or strips their reasoning."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from typing import NamedTuple

from sglang_repro.protocol import Message
from sglang_repro.traffic.miss_causes.cause import RequestCause, Rewrite
from sglang_repro.traffic.read.messages import stable_content
from sglang_repro.traffic.requests import Request

REASONING, TRIMMED, WINDOW = "stripped_reasoning", "trimmed_tool_output", "sliding_window"
# In the order in which they are undone.
DESCRIPTIONS = {
    REASONING: ("Reasoning is stripped from earlier turns", "keep each turn's reasoning in the history"),
    TRIMMED: ("Tool output is trimmed after it was sent", "leave tool output as it was first sent"),
    WINDOW: ("A sliding window drops the oldest turns", "keep the whole history"),
}
# One session may have several threads, such as an agent and what writes its title.
MOST_THREADS = 4


class Sent(NamedTuple):
    messages: Sequence[Message]
    restored: list[tuple[Message, ...]]
    """For each message, what stands in its place once the edits are undone."""


class Match(NamedTuple):
    before: int
    now: int | None
    edit: str | None


class HistoryEdits:
    """Follows conversations, notes their edits, and undoes those of one kind."""

    def __init__(self, undoes: str | None = None) -> None:
        self._undoes = undoes
        self._threads: dict[str, list[Sent]] = {}
        self._edits: set[str | None] = set()

    def causes(self) -> Iterator[RequestCause]:
        for kind, (summary, advice) in DESCRIPTIONS.items():
            if kind in self._edits:
                yield RequestCause(kind, summary, advice, partial(_undoing, kind))

    def observe(self, request: Request) -> Request:
        if not (messages := request.messages) or request.conversation is None:
            return request
        threads = self._threads.pop(request.conversation, [])
        restored: list[tuple[Message, ...]] = [(message,) for message in messages]
        if threads:
            aligned = [(_align(sent.messages, messages), at) for at, sent in enumerate(threads)]
            matches, at = max(aligned, key=lambda one: (sum(m.now is not None for m in one[0]), one[1]))
            if any(m.now is not None and messages[m.now]["role"] in ("user", "assistant") for m in matches):
                self._restore(threads.pop(at), matches, restored)
        if not request.is_last:
            self._threads[request.conversation] = [*threads, Sent(messages, restored)][-MOST_THREADS:]
        whole = tuple(message for group in restored for message in group)
        return request if whole == messages else replace(request, messages=whole)

    def _restore(self, sent: Sent, matches: list[Match], restored: list[tuple[Message, ...]]) -> None:
        dropped: tuple[Message, ...] = ()
        for before, now, edit in matches:
            self._edits.add(edit)
            if now is None:
                dropped += sent.restored[before] * (self._undoes == WINDOW)
            elif sent.messages[before]["role"] != "system":
                is_undone = edit == self._undoes or restored[now][0] == sent.messages[before]
                *earlier, itself = sent.restored[before]
                restored[now], dropped = (*dropped, *earlier, itself if is_undone else restored[now][0]), ()


def _undoing(kind: str) -> Rewrite:
    return HistoryEdits(kind).observe


def _align(before: Sequence[Message], now: Sequence[Message]) -> list[Match]:
    """What became of each earlier message, where that is one of the known edits or none."""
    start = before[0]["role"] == now[0]["role"] == "system"
    if before[start:] == now[start : len(before)]:
        return [Match(at, at, None) for at in range(len(before))]
    matcher = SequenceMatcher(None, list(map(_key, before)), list(map(_key, now)), autojunk=False)
    matches: list[Match] = []
    for _, begin, end, now_begin, now_end in matcher.get_opcodes():
        is_tail = end == len(before)  # Then new messages follow, and else those dropped go before.
        shift = now_begin - begin if is_tail else now_end - end
        paired = [at for at in range(begin, end) if now_begin <= at + shift < now_end]
        edits = [_edit(before, at, now[at + shift]) for at in paired]
        if not is_tail and "other" not in edits:
            matches += [Match(at, None, WINDOW) for at in range(begin, end - len(paired))]
        matches += [Match(at, at + shift, e) for at, e in zip(paired, edits, strict=True) if e != "other"]
    return matches


def _key(turn: Message) -> object:
    """What no known edit changes."""
    is_spoken = turn["role"] in ("user", "assistant")
    return stable_content(turn) if is_spoken else (turn["role"], turn.get("tool_call_id"))


def _edit(before: Sequence[Message], at: int, now: Message) -> str | None:
    was = before[at]
    if was["role"] != now["role"] or was.get("tool_calls") != now.get("tool_calls"):
        return "other"
    if was["content"] == now["content"] or was["role"] == "system":
        return None
    if was["role"] == "assistant":
        is_stripped = stable_content(was) == stable_content(now) or was["content"].endswith(now["content"])
        return REASONING if is_stripped else "other"
    # Without tool calls, an agent hands back output as the user's answer to a reply.
    is_answer = at and before[at - 1]["role"] == "assistant" and len(now["content"]) < len(was["content"])
    return TRIMMED if was["role"] == "tool" or is_answer else "other"
