"""Reads a growing output as an assistant's message: its thinking, its text, and its calls of tools."""

from dataclasses import dataclass, field

from sglang_repro.protocol import Generation, ReasoningParser
from sglang_repro.protocol.reasoning import Stage
from sglang_repro.runtime.serving.call_reader import CallForm, CallPart, CallReader
from sglang_repro.runtime.serving.response_template import ResponseForm, ResponseReader


@dataclass(frozen=True)
class MessageForm:
    calls: CallForm = field(default_factory=CallForm)
    space: str = ""
    """What the output may start with that is no part of the message."""
    tags: ReasoningParser | None = None
    """The tags around any thinking that the engine has left in the text."""
    stage: Stage = "undecided"
    parts_thinking: bool = False
    """Whether the thinking is reported apart. If not, it stays in the content."""
    response: ResponseForm | None = None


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
        self._response = form.response and ResponseReader(form.response)
        self._thought_before_calls = self._thought_sent = 0

    @property
    def calls(self) -> int:
        """How many the client can run: none, while the arguments of one are not whole JSON."""
        return 0 if self.has_broken_call else self._answer.calls

    @property
    def has_broken_call(self) -> bool:
        parser_failed = bool(self._response and self._response.has_failed)
        return parser_failed or self._answer.whole_calls < self._answer.calls

    def read(self, generation: Generation) -> News:
        is_final = generation.finish_reason is not None
        parsed = self._response.read(generation) if self._response else []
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
        content, calls = self._answer.read(answer, is_final, generation.finish_reason == "length")
        calls += [part for call in parsed for part in self._answer.add(*call)]
        is_parted = generation.reasoning is not None or self._form.parts_thinking
        return News(news, content, calls) if is_parted else News("", news + content, calls)

    def _parts(self, generation: Generation) -> tuple[str, str, bool]:
        """The thought, the answer, and whether the thought is still open."""
        form, text = self._form, generation.text.removeprefix(self._form.space)
        tags, is_final = form.tags, generation.finish_reason is not None
        if response := self._response:
            text = response.content.strip()
            if tags is None and generation.reasoning is None:
                return response.thought.strip(), text, response.is_thinking
        if generation.reasoning is not None:
            return generation.reasoning, text, generation.is_thinking
        if tags is None:
            return "", text, False
        if form.parts_thinking:
            thought, answer = tags.split_from(form.stage, text, is_final)
            return thought, answer, not answer and tags.end not in text
        if form.stage in ("opened", "thinking") or text.lstrip().startswith(tags.start):
            thought, end, answer = text.partition(tags.end)
            return thought + end, answer, not end
        return "", "" if not is_final and tags.start.startswith(text.lstrip()) else text, False
