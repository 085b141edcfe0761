"""Parts a reasoning model's thinking from its answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from sglang_repro.protocol.checks import require_choice

Stage = Literal["undecided", "opened", "thinking", "answering"]
"""Where a prompt leaves a reply. A thought that is `opened` has no words yet."""


@dataclass(frozen=True)
class ReasoningParser:
    start: str = "<think>"
    end: str = "</think>"
    always_thinks: bool = False
    """Its output is thinking from the first token, with or without `start`."""

    def stage_after(self, prompt: str, header: str = "") -> Stage:
        """In a chat only the open turn counts, which starts at the last `header`; elsewhere the last tag."""
        turn = prompt.rfind(header) if header else -1
        _, closed, rest = prompt[max(turn, 0) :].rpartition(self.end)
        before, opened, thought = rest.partition(self.start)
        # An answer may mention the tag.
        if opened and (turn < 0 or header.startswith(before.strip()) or not thought.strip()):
            return "thinking" if thought.strip() else "opened"
        if (closed and not rest.strip()) if turn < 0 else (closed or rest.strip() != header):
            return "answering"
        return "opened" if self.always_thinks else "undecided"

    def split(
        self, output: str, *, prompt: str = "", header: str = "", is_final: bool = True
    ) -> tuple[str, str]:
        """The thinking and the answer, without the tags and the white space beside them."""
        return self.split_from(self.stage_after(prompt, header), output, is_final)

    def split_from(self, stage: Stage, output: str, is_final: bool) -> tuple[str, str]:
        """Until `is_final`, what may still become a tag is held back, so both parts only grow."""
        text = output.lstrip()
        if stage == "thinking":
            text = output
        elif text.startswith(self.start):
            text = text.removeprefix(self.start).lstrip()
        elif not is_final and self.start.startswith(text):
            return "", ""
        elif stage != "opened":
            return "", output
        thinking, ended, answer = text.partition(self.end)
        if not (ended or is_final):
            held = next((n for n in range(len(self.end), 0, -1) if text.endswith(self.end[:n])), 0)
            thinking = text[: len(text) - held]
        return thinking.rstrip(), answer.lstrip()


REASONING_PARSERS: Mapping[str, ReasoningParser] = {
    "qwen3": ReasoningParser(),
    "deepseek-r1": ReasoningParser(always_thinks=True),
    "qwen3-thinking": ReasoningParser(always_thinks=True),
    "glm45": ReasoningParser(),
    "kimi": ReasoningParser("◁think▷", "◁/think▷"),
}


def reasoning_parser(name: str) -> ReasoningParser:
    require_choice("reasoning_parser", name, REASONING_PARSERS)
    return REASONING_PARSERS[name]
