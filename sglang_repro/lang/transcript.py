"""A state's text: plain text, and turns that the model's own chat template lays out."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix

from sglang_repro.inputs.chat_template import ChatTemplate
from sglang_repro.inputs.reply_layout import Render, ReplyLayout, open_turn
from sglang_repro.lang.ir import RoleBegin, RoleEnd, Show, Text
from sglang_repro.protocol import NO_ROLE, Message, Splice, Visual

Edit = Text | Show | RoleBegin | RoleEnd

_ANCHOR_LENGTH = 64


class Generated(Text):
    """A model's raw output. It may hold a thought, so it follows the generation prompt unchanged."""


@dataclass
class Template:
    """A back end's chat template. Its layout is probed only once a program needs it."""

    render: Render
    known: ChatTemplate | None = None
    """The template behind `render`, if that is known. It keeps its layout from one run to the next."""
    takes_parts: bool = False

    @cached_property
    def layout(self) -> ReplyLayout:
        return self.known.reply_layout if self.known else ReplyLayout.probe(self.render)


@dataclass
class Transcript:
    """A template may rewrite earlier turns, so the whole conversation is rendered afresh when a turn has
    changed. That waits until the text is needed: some templates refuse half a conversation.
    """

    template: Template
    ended: tuple[Message, ...] = ()
    role: str = NO_ROLE
    content: str = ""
    visuals: tuple[Visual, ...] = ()
    _before_content: str | None = ""
    _begun_text: str | None = None
    """The whole text, while the program's own words have begun the open reply."""
    _is_generated: bool = False
    """The model began the open turn."""
    _splices: tuple[Splice, ...] = ()
    _spliced_text: str = ""

    @property
    def is_at_reply(self) -> bool:
        return self.role == "assistant" and not self.content

    @property
    def adds_special_tokens(self) -> bool:
        """A chat template writes any BOS itself, but a vision model's leaves that to its processor."""
        is_chat = (self.ended[0]["role"] if self.ended else self.role) != NO_ROLE
        return not is_chat or self.template.takes_parts or bool(self.visuals)

    def apply(self, edit: Edit) -> None:
        self._begun_text = None
        match edit:
            case Text(text):
                if not self.content:
                    self._is_generated = isinstance(edit, Generated)
                self.content += text
            case Show(visual):
                self.content += visual.mark
                self.visuals += (visual,)
            case RoleBegin(role):
                if self.role != NO_ROLE:
                    raise ValueError(f"a {role} turn cannot begin inside a {self.role} turn")
                self._turn_to(role)
            case RoleEnd(role):
                if self.role != role:
                    raise ValueError(f"there is no {role} turn to end")
                self._turn_to(NO_ROLE)

    def text(self) -> str:
        if self.role == "assistant" and self.content and not self._is_generated:
            with suppress(ValueError):  # It may still have a generation prompt for this conversation.
                self._begun_text = self._begun_text or self._begun(self.content)
                return self._begun_text
        if self._before_content is None:
            self._before_content = self._with_plain_text(self._conversation())
        return self._before_content + self.content

    def answer_prompt(self) -> str:
        """The prompt for a reply that cannot hold a thought."""
        template = self.template
        return self._with_plain_text(template.layout.answer_prompt(template.render, self._messages()))

    def with_choices(self, choices: Sequence[str]) -> tuple[str, tuple[str, ...]]:
        """The text that all choices follow, and what each adds to it."""
        if self.is_at_reply:
            with suppress(ValueError):
                context = self._begun("").removesuffix(self.template.layout.space)
                added = (self._begun(choice).removeprefix(context) for choice in choices)
                return context, tuple(one or choice for one, choice in zip(added, choices, strict=True))
        return self.text(), tuple(choices)

    def turns(self) -> tuple[Message, ...]:
        """All turns, the open one last; or none, if the text has no roles."""
        is_plain = not self.ended and self.role == NO_ROLE
        last = {"role": self.role, "content": self.content}
        return () if is_plain else tuple(map(self._as_content, (*self.ended, last)))

    def added_since(self, old: "Transcript") -> str:
        if (old.ended, old.role) == (self.ended, self.role):
            return self.content[len(old.content) :]
        return added_text(old.text(), self.text())

    def splices(self) -> tuple[Splice, ...]:
        """Empty once a template has rewritten the text that they point into."""
        return self._splices if self._splices and self.text().startswith(self._spliced_text) else ()

    def note_splice(self, branch: str, before: str) -> None:
        """A branch ended with the text `branch`, and its edits were just applied to `before`."""
        text = self.text()
        own = text[len(before) :] if text.startswith(before) else ""
        fork = branch.removesuffix(own)
        if fork not in (branch, before) and before.startswith(fork):
            self._splices = (*self.splices(), Splice(len(fork), len(before), len(text)))
            self._spliced_text = text

    def _turn_to(self, role: str) -> None:
        if self.content or self.role != NO_ROLE:
            self.ended += ({"role": self.role, "content": self.content},)
        self.role, self.content, self._before_content = role, "", None

    def _as_content(self, turn: Message) -> Message:
        return self.template.layout.as_content(turn) if turn["content"][:1].isspace() else turn

    def _messages(self, count: int | None = None) -> list[dict[str, str]]:
        return spoken(list(map(self._as_content, self.ended[:count])))

    def _begun(self, reply: str) -> str:
        content = self._as_content({"role": "assistant", "content": reply})["content"]
        return self._with_plain_text(open_turn(self.template.render, self._messages(), "assistant", content))

    def _conversation(self) -> str:
        if self.role in ("assistant", NO_ROLE):
            return self.template.render(self._messages(), add_generation_prompt=self.role == "assistant")
        return open_turn(self.template.render, self._messages(), self.role, "")

    def _with_plain_text(self, conversation: str) -> str:
        """Put what was written between turns back where it stood."""
        for index, turn in reversed(list(enumerate(self.ended))):
            if turn["role"] == NO_ROLE:
                before = self._messages(index)
                rendered = self.template.render(before, add_generation_prompt=False) if before else ""
                at = len(commonprefix([rendered, conversation]))  # noqa: RUF071 (not paths)
                conversation = conversation[:at] + turn["content"] + conversation[at:]
        return conversation


def spoken(turns: Sequence[Message]) -> list[dict[str, str]]:
    return [dict(turn) for turn in turns if turn["role"] != NO_ROLE]


def added_text(old: str, new: str) -> str:
    """What follows the old text in the new one, even if a template has since rewritten the old one."""
    if new.startswith(old):
        return new[len(old) :]
    same = len(commonprefix([old, new]))  # noqa: RUF071 (not paths)
    anchor = old[same:].strip()[-_ANCHOR_LENGTH:]
    while (found := new.find(anchor, same)) < 0:
        anchor = anchor[1:]
    return new[found + len(anchor) :]
