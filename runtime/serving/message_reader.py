"""Reads a growing output as an assistant's message: its thinking, its text, and its calls of tools."""

from dataclasses import dataclass, field

from sglang_repro.protocol import Generation, ReasoningParser
from sglang_repro.runtime.serving.call_reader import CallForm, CallPart, CallReader


@dataclass(frozen=True)
class MessageForm:
    calls: CallForm = field(default_factory=CallForm)
    space: str = ""
    """What the output may start with that is no part of the message."""
    tags: ReasoningParser | None = None
    """Of thinking that is left in the text."""
    starts_thinking: bool = False


@dataclass(frozen=True)
class News:
    reasoning: str
    content: str
    calls: list[CallPart]


class MessageReader:
    """A call inside a thought is only a plan, unless the model ends its turn without closing that thought."""

    def __init__(self, form: MessageForm) -> None:
        self._form, self._answer = form, CallReader(form.calls)
        self._in_thought = CallReader(form.calls)
        self._thought_before_calls = self._thought_sent = 0

    @property
    def calls(self) -> int:
        """How many the client can run: none, while the arguments of one are not whole JSON."""
        return 0 if self.has_broken_call else self._answer.calls

    @property
    def has_broken_call(self) -> bool:
        return self._answer.whole_calls < self._answer.calls

    def read(self, generation: Generation) -> News:
        is_final = generation.finish_reason is not None
        thought, answer, is_open = self._parts(generation)
        if is_open:
            self._thought_before_calls += len(self._in_thought.read(thought, is_final)[0])
            is_acted_on = generation.finish_reason == "stop" and self._in_thought.calls > 0
            if is_acted_on:
                answer = thought[self._thought_before_calls :]
            if is_acted_on or not is_final:
                thought = thought[: self._thought_before_calls]
        news = thought[self._thought_sent :]
        self._thought_sent += len(news)
        content, calls = self._answer.read(answer, is_final)
        return News("", news + content, calls) if generation.reasoning is None else News(news, content, calls)

    def _parts(self, generation: Generation) -> tuple[str, str, bool]:
        """The thought, the answer, and whether the thought is still open."""
        text, tags = generation.text.removeprefix(self._form.space), self._form.tags
        if generation.reasoning is not None:
            return generation.reasoning, text, generation.is_thinking
        if tags is None:
            return "", text, False
        if self._form.starts_thinking or text.lstrip().startswith(tags.start):
            thought, end, answer = text.partition(tags.end)
            return thought + end, answer, not end
        may_open = generation.finish_reason is None and tags.start.startswith(text.lstrip())
        return "", "" if may_open else text, False
