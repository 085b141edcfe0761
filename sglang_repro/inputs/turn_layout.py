"""What a chat template writes around an assistant's thought and answer, found by having it write examples."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, Self

from sglang_repro.protocol import REASONING_PARSERS, ReasoningParser

Turn = Mapping[str, Any]
Show = Callable[..., str]
"""Renders turns, with a generation prompt if `opens`. Gives an empty text if the template refuses them."""

TAG = r"<[^<>\s=]+>|\[/?[A-Z_]+\]"
NAME = "probe_call"
"""The tool's name in the example calls."""
QUESTION = {"role": "user", "content": "probe_question"}

_PIECE = re.compile(rf"{TAG}|<[^<>\s=]*|\w+|.", re.DOTALL)
# Mistral's templates take a thought only as a part of the content.
_KNOWN_TAGS = (*REASONING_PARSERS.values(), ReasoningParser("[THINK]", "[/THINK]"))


def pieces(markup: str) -> list[str]:
    """Tags, words and single characters. Two texts are compared by these, so that no tag is cut."""
    return _PIECE.findall(markup)


def common_start(one: str, other: str) -> str:
    return "".join(commonprefix([pieces(one), pieces(other)]))  # noqa: RUF071 (not paths)


def common_end(one: str, other: str) -> str:
    return "".join(commonprefix([pieces(one)[::-1], pieces(other)[::-1]])[::-1])  # noqa: RUF071


def after_question(show: Show, *turns: Turn, opens: bool = False) -> str:
    return show(QUESTION, *turns, opens=opens).rpartition(QUESTION["content"])[2]


@dataclass(frozen=True)
class TurnLayout:
    tags: ReasoningParser | None = None
    lead: str = ""
    """What stands between a question and either an answer or a call, when there is no thought."""
    answer_opening: str = ""
    """Markup that the model writes before an answer, but not before a call: Harmony's final channel."""
    answer_closing: str = ""

    @property
    def has_own_tags(self) -> bool:
        """Whether its thinking has tags that no `reasoning_parser` knows."""
        return self.tags is not None and self.tags not in REASONING_PARSERS.values()

    @classmethod
    def probe(cls, show: Show, source: str) -> Self:
        answer = {"role": "assistant", "content": "probe_answer"}
        begun, is_shown, closing = after_question(show, answer).partition(answer["content"])
        shared = common_start(begun, after_question(show, opens=True))
        call = {"id": "call00001", "type": "function", "function": {"name": NAME, "arguments": {}}}
        tags = next((one for one in _KNOWN_TAGS if one.end in source), None)
        # Some keep a thought only where it leads to a call.
        for turn in (answer, answer | {"content": "", "tool_calls": [call]}):
            text = after_question(show, {**turn, "reasoning_content": "probe_thought"})
            before, _, after = text.partition("probe_thought")
            if (starts := re.findall(TAG, before)) and (end := re.match(rf"\s*({TAG})", after)):
                start = re.split(r"(?<=>)\s*(?=<)", before.removeprefix(shared).strip())[-1]
                own = ReasoningParser(start or starts[-1], end[1])
                tags = next((one for one in _KNOWN_TAGS if one.end == own.end), own)
                break
        opening = _after_thought(begun.removeprefix(shared), tags) if is_shown else ""
        opening = opening if re.search(TAG, opening) else ""
        return cls(tags, begun.removesuffix(opening), opening, closing)

    def written(self, turn: str) -> str:
        """The part of a rendered turn that the model itself writes to call NAME, after any thought."""
        front, name, rest = turn.removeprefix(common_start(turn, self.lead)).partition(NAME)
        own = _after_thought(front, self.tags) + name + rest
        own = own.removesuffix(common_end(own, self.answer_closing))
        return (own if self.answer_opening else own.lstrip()).rstrip()


def _after_thought(text: str, tags: ReasoningParser | None) -> str:
    return text.rpartition(tags.end)[2] if tags else text
