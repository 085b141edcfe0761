"""Finds the conversation of each request, in time order, and adds the turns that it was logged without."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence

from sglang_repro.protocol import Message
from sglang_repro.traffic.layout.synthetic_text import words
from sglang_repro.traffic.read.messages import stable_content
from sglang_repro.traffic.requests import Blocks, Request

# A message of this many characters is not said twice by chance.
DISTINCT = 40
SYNTHETIC_REPLY_TOKENS = 64
NO_REPLY = "the reply before is not in the log, so made-up words stand in its place"
NO_PARENT = "the turns before are not in the log, so the prompt lacks them"


class Conversations:
    """Numbers conversations in the order in which they start."""

    def __init__(self, caveats: Counter[str], has_parents: bool) -> None:
        self.count = 0
        self._caveats, self._has_parents = caveats, has_parents
        self._named: dict[tuple[str, str | None], int] = {}
        self._histories: dict[tuple[str, str | None], tuple[tuple[Message, ...], bool]] = {}
        self._awaiting: dict[int, list[int]] = {}
        """For each hash of an ending, the requests that had it and have not been continued."""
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
        turns = [turn for turn in request.messages if turn["role"] != "system"]
        is_nameless = request.conversation is None and turns
        if is_nameless and (continued := self._continues(turns)) is not None and number is None:
            number = continued
        if number is None:
            number, self.count = self.count, self.count + 1
        for ending in set(_ending_hashes(turns)) if is_nameless else ():
            self._awaiting.setdefault(ending, []).append(len(self._numbers))
        self._numbers.append(number)
        self._continued.append(False)
        self._named |= dict.fromkeys(own, number)
        request.conversation = str(number)

    def _continues(self, turns: Sequence[Message]) -> int | None:
        """A chat request continues the one that ended as it does before its last reply."""
        reply = next((at for at in reversed(range(len(turns))) if turns[at]["role"] == "assistant"), 0)
        found = None
        for ending in _ending_hashes(turns[:reply], turns[reply]) if reply else ():
            waiting = self._awaiting.get(ending, [])
            while waiting and (found is None or self._continued[waiting[-1]]):
                if not self._continued[earlier := waiting.pop()]:
                    self._continued[earlier], found = True, self._numbers[earlier]
            if not waiting:
                self._awaiting.pop(ending, None)
        return found

    def _add_history(
        self, request: Request, before: list[tuple[str, str | None]], own: list[tuple[str, str | None]]
    ) -> None:
        """The system prompt is each request's own."""
        opening = request.messages[: request.messages[0]["role"] == "system"]
        histories = (self._histories[n] for n in before if n in self._histories and request.adds_turns)
        earlier, is_synthetic = next(histories, ((), False))
        if is_synthetic or (request.parent and not earlier):
            self._caveats[NO_REPLY if is_synthetic else NO_PARENT] += 1
        turns = (*earlier, *request.messages[len(opening) :])
        request.messages = (*opening, *turns)
        length = request.output_tokens or min(
            request.max_tokens or SYNTHETIC_REPLY_TOKENS, SYNTHETIC_REPLY_TOKENS
        )
        reply = request.reply or [
            {"role": "assistant", "content": words(random.Random(len(self._numbers)), length)}
        ]
        self._histories |= dict.fromkeys(own, ((*turns, *reply), not request.reply))


def _ending_hashes(turns: Sequence[Message], reply: Message | None = None) -> Iterator[int]:
    """Hashes of ever shorter ends of a history, since an agent may change the rest. System prompts are
    not compared, since they are where a time or an id tends to be.
    """
    contents = list(map(stable_content, turns))
    yield hash(tuple(contents))
    if len(contents) > 1:
        yield hash(tuple(contents[-2:]))
    for one in contents[:-3:-1]:
        is_distinct = len(one[1]) + len(one[2]) >= DISTINCT and (
            reply is None or stable_content(reply) != one
        )
        if len(contents) > 1 and is_distinct:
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
