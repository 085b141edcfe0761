"""Finds the conversation of each request, in time order, and adds the turns that it was logged without."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence

from sglang_repro.protocol import Message
from sglang_repro.traffic.layout.synthetic_text import words
from sglang_repro.traffic.read.messages import THINKING
from sglang_repro.traffic.requests import Blocks, Request

# A message of this many characters is not said twice by chance.
DISTINCT = 40
MADE_UP_REPLY = 64
NO_REPLY = "the reply before is not in the log, so made-up words stand in its place"
NO_PARENT = "the turns before are not in the log, so the prompt lacks them"


class Conversations:
    """Numbers them as they start."""

    def __init__(self, doubts: Counter[str], has_parents: bool) -> None:
        self.count = 0
        self._doubts, self._has_parents = doubts, has_parents
        self._named: dict[tuple[str, str | None], int] = {}
        self._histories: dict[tuple[str, str | None], tuple[tuple[Message, ...], bool]] = {}
        self._awaiting: dict[int, list[int]] = {}
        """For each mark, the requests that left it and have not been continued."""
        self._continued = bytearray()
        self._numbers: list[int] = []

    def place(self, request: Request) -> None:
        own = [("conversation", request.conversation)] * bool(request.conversation)
        before = [("id", request.parent)] * bool(request.parent) + own
        own += [("id", request.id)] * bool(self._has_parents and request.id)
        if request.adds_turns or (self._has_parents and request.messages and request.id):
            self._add_history(request, before, own)
        if request.trace_id and not request.conversation:
            before.append(("trace", request.trace_id))
            own.append(before[-1])

        number = next((self._named[name] for name in before if name in self._named), None)
        said = [turn for turn in request.messages if turn["role"] != "system"]
        is_nameless = request.conversation is None and said
        if is_nameless and (continued := self._continues(said)) is not None and number is None:
            number = continued
        if number is None:
            number, self.count = self.count, self.count + 1
        for mark in set(_marks(said)) if is_nameless else ():
            self._awaiting.setdefault(mark, []).append(len(self._numbers))
        self._numbers.append(number)
        self._continued.append(False)
        self._named |= dict.fromkeys(own, number)
        request.conversation = str(number)

    def _continues(self, said: Sequence[Message]) -> int | None:
        """A chat request continues the one that ended as it does before its last reply."""
        reply = next((at for at in reversed(range(len(said))) if said[at]["role"] == "assistant"), 0)
        found = None
        for mark in _marks(said[:reply], said[reply]) if reply else ():
            waiting = self._awaiting.get(mark, [])
            while waiting and (found is None or self._continued[waiting[-1]]):
                if not self._continued[earlier := waiting.pop()]:
                    self._continued[earlier], found = True, self._numbers[earlier]
            if not waiting:
                self._awaiting.pop(mark, None)
        return found

    def _add_history(
        self, request: Request, before: list[tuple[str, str | None]], own: list[tuple[str, str | None]]
    ) -> None:
        """The system prompt is each request's own."""
        opening = request.messages[: request.messages[0]["role"] == "system"]
        histories = (self._histories[n] for n in before if n in self._histories and request.adds_turns)
        earlier, is_made_up = next(histories, ((), False))
        if is_made_up or (request.parent and not earlier):
            self._doubts[NO_REPLY if is_made_up else NO_PARENT] += 1
        said = (*earlier, *request.messages[len(opening) :])
        request.messages = (*opening, *said)
        length = request.output_tokens or min(request.max_tokens or MADE_UP_REPLY, MADE_UP_REPLY)
        reply = request.reply or [
            {"role": "assistant", "content": words(random.Random(len(self._numbers)), length)}
        ]
        self._histories |= dict.fromkeys(own, ((*said, *reply), not request.reply))


def gist(turn: Message) -> tuple[str, str, str]:
    """What is left of a message if its reasoning is stripped."""
    text = turn["content"]
    if turn["role"] == "assistant" and "</" in text:
        text = THINKING.sub("", text)
    return turn["role"], text.strip(), str(turn.get("tool_calls", ""))


def _marks(said: Sequence[Message], reply: Message | None = None) -> Iterator[int]:
    """Ever less of how a history ends, since an agent may drop, trim or rewrite the rest. System prompts are
    not compared, since they are where a time or an id tends to be.
    """
    gists = list(map(gist, said))
    yield hash(tuple(gists))
    if len(gists) > 1:
        yield hash(tuple(gists[-2:]))
    for one in gists[:-3:-1]:
        is_distinct = len(one[1]) + len(one[2]) >= DISTINCT and (reply is None or gist(reply) != one)
        if len(gists) > 1 and is_distinct:
            yield hash((one,))


def guess_by_blocks(prompts: Sequence[Blocks]) -> list[int]:
    """For a trace that names no conversations: each request's, as the index of its first request.

    A request continues the latest one whose full blocks it starts with, if the last of those was new then.
    """
    seen: dict[str, set[int]] = {}
    ends: dict[tuple[str, int], int] = {}
    firsts: list[int] = []
    for number, blocks in enumerate(prompts):
        full, scope = blocks.ids[: blocks.tokens // blocks.size], blocks.scope
        firsts.append(
            next((ends.pop((scope, one)) for one in reversed(full) if (scope, one) in ends), number)
        )
        known = seen.setdefault(scope, set())
        if len(full) > 1 and (full[-1] not in known or firsts[-1] != number):
            ends[scope, full[-1]] = firsts[-1]
        known.update(full)
    return firsts
