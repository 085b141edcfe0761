"""Where a chat template puts an assistant's reply, found by having it lay out examples.

A generation prompt is where the model starts to write. An answer's first word may come later, after a space,
an empty thought or a channel's name, or even earlier, if that prompt opens a thought.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Protocol

from sglang_repro.inputs.pattern import first_characters, with_optional_space
from sglang_repro.protocol import Message, SamplingParams

_QUESTION, _CONTENT_ENDS = "\ue000question\ue000", "\ue000content\ue000"
_USER, _SYSTEM = {"role": "user", "content": _QUESTION}, {"role": "system", "content": "x"}


class Render(Protocol):
    def __call__(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str: ...


def open_turn(render: Render, before: Sequence[Message], role: str, content: str) -> str:
    """The conversation up to the end of its last turn's content, as with `continue_final_message`."""
    whole = render([*before, {"role": role, "content": content + _CONTENT_ENDS}], add_generation_prompt=False)
    text, is_shown, _ = whole.rpartition(_CONTENT_ENDS)
    if not is_shown:
        raise ValueError(f"the model's chat template leaves out this {role} turn")
    return text


@dataclass(frozen=True)
class ReplyLayout:
    header: str = ""
    """What opens every turn of the assistant. Empty if that is not known."""
    space: str = ""
    """White space that the template puts before a reply, and the model writes as part of its first token."""
    closing: str = ""
    """What follows the last reply of a conversation."""

    @classmethod
    def probe(cls, render: Render) -> "ReplyLayout":
        for before in ([_USER], [_SYSTEM, _USER]):
            with suppress(Exception):  # A template is a program, and may raise anything.
                return cls._after(render, before)
        return cls()

    @classmethod
    def _after(cls, render: Render, before: Sequence[Message]) -> "ReplyLayout":
        answered = [*before, {"role": "assistant", "content": _CONTENT_ENDS}]
        ended, opened, whole = (
            render(messages, add_generation_prompt=opens).rpartition(_QUESTION)[2]
            for messages, opens in ((before, False), (before, True), (answered, False))
        )
        begun, closing = whole.split(_CONTENT_ENDS)
        shared, gap = commonprefix([opened, begun]), begun.removeprefix(opened)  # noqa: RUF071 (not paths)
        return cls(
            shared.removeprefix(ended).strip() or shared.strip(), gap if gap.isspace() else "", closing
        )

    def as_content(self, message: Message) -> Message:
        """A reply as it was generated has the template's space, which must not be written twice."""
        if message["role"] != "assistant":
            return message
        return {**message, "content": message["content"].removeprefix(self.space)}

    def answer_prompt(self, render: Render, before: Sequence[Message]) -> str:
        """The generation prompt, taken on to where an answer's first word stands."""
        opened = render(before, add_generation_prompt=True)
        with suppress(ValueError):
            begun = open_turn(render, before, "assistant", "")
            return opened[: opened.rindex(self.header)] + begun[begun.rindex(self.header) :]
        return opened

    def healed(self, prompt: str, sampling: SamplingParams) -> tuple[str, SamplingParams, str]:
        """For a regex after `answer_prompt`: the model writes the space itself, where it belongs to a word.

        Also returns what the output may then start with that is no part of the match.
        """
        if self.space != " " or sampling.regex is None or not prompt.endswith(" "):
            return prompt, sampling, ""
        with suppress(ValueError):  # The back end says what is wrong with the regex, if anything is.
            first = first_characters(sampling.regex)
            if any(low <= ord(" ") <= high for low, high in first):
                return prompt[:-1], sampling, ""
            if any(chr(end).isalpha() for ends in first for end in ends):
                return prompt[:-1], replace(sampling, regex=with_optional_space(sampling.regex)), " "
        return prompt, sampling, ""
