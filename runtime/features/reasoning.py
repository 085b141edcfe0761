"""Requests to a model that thinks before it answers."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sglang_repro.protocol import GenerateRequest, Generation, TokenLogprob, reasoning_parser
from sglang_repro.runtime.features.strict_calls import StrictCallsRequest
from sglang_repro.runtime.requests.constrained import ConstrainedRequest, with_tokens
from sglang_repro.runtime.requests.generate import Decoding, TextRequest


class _Thinker(TextRequest):
    """Knows the tags, keeps them in its text, and knows where the prompt has left the thought."""

    def __init__(self, request: GenerateRequest, prompt: list[int], decoding: Decoding) -> None:
        super().__init__(request, prompt, decoding)
        tokenizer, asked = decoding.tokenizer, request.prompt
        self._parser = reasoning_parser(str(request.reasoning_parser))
        self._asked = asked if isinstance(asked, str) else tokenizer.decode(asked, specials=True)
        self._header = tokenizer.chat_template.reply_layout.header
        self._tags = tokenizer.marks([self._parser.start, self._parser.end])
        self._marks |= self._tags

    def _split(self, text: str) -> tuple[str, str]:
        is_final = self._finish_reason is not None
        return self._parser.split(text, prompt=self._asked, header=self._header, is_final=is_final)


class ReasoningRequest(_Thinker):
    def reply(self) -> Generation:
        whole = super().reply()
        reasoning, text = self._split(whole.text)
        is_thinking = not text and self._parser.end not in whole.text
        return replace(whole, text=text, reasoning=reasoning, is_thinking=is_thinking)


class ReasoningWithStrictCalls(ReasoningRequest, StrictCallsRequest):
    pass


class ReasoningThenConstrained(_Thinker, ConstrainedRequest):
    """The model writes freely until it closes its thinking, and only then under the pattern.

    Where the prompt leaves it open whether to think, the first token decides: the tag's, or the pattern's.
    """

    def __init__(self, request: GenerateRequest, prompt: list[int], decoding: Decoding) -> None:
        # Retokenising would take in the thinking too.
        super().__init__(request, prompt, replace(decoding, retokenises=False))
        stage = self._parser.stage_after(self._asked, self._header)
        self._is_thinking, self._is_undecided = stage in ("opened", "thinking"), stage == "undecided"
        self._opening: deque[int] = deque()
        """The tokens of the opening tag that are still to come."""
        self._thought = ""

    def _begin(self) -> None:
        if self._is_undecided:
            start = self._parser.start
            whole = [token for token, tag in self._tags.items() if tag == start]
            self._opening.extend(whole or self._vocabulary.encode(start.encode()))
            mask = self._mask()
            # A tag that starts as the answer may, such as with "<", cannot be told from it in time.
            self._is_undecided = bool(whole) or with_tokens(mask, [self._opening[0]]) != mask
            self._sequence.allowed = with_tokens(mask, [self._opening[0]])
        if self._is_thinking or self._is_undecided:
            free = self._vocabulary.lengths > 0  # So it cannot end before it has answered.
            self._free = with_tokens(np.packbits(free, bitorder="little").tobytes(), self._tags)
            self._sequence.allowed = self._sequence.allowed or self._free
        else:
            super()._begin()

    def _append(self, token: int, entry: TokenLogprob | None) -> None:
        if self._is_undecided:
            self._is_undecided, self._is_thinking = False, token == self._opening[0]
        (self._think if self._is_thinking else super()._append)(token, entry)

    def _think(self, token: int, entry: TokenLogprob | None) -> None:
        self._sequence.tokens.append(token)
        text = self._write(token, entry)
        self._thought += text
        if self._opening:
            self._opening.popleft()
        self._is_thinking = self._parser.end not in self._thought[-len(text + self._parser.end) :]
        if len(self._output) == self._limit:
            self._finish("length")
        elif not self._is_thinking:
            self._restart_text()
            self._go_on()
        elif self._opening:
            self._sequence.allowed = with_tokens(bytes(len(self._free)), [self._opening[0]])
        else:
            self._sequence.allowed = self._free

    def reply(self) -> Generation:
        reasoning, _ = self._split(self._thought)
        return replace(super().reply(), reasoning=reasoning)


WITH_REASONING: Mapping[type[TextRequest], type[TextRequest]] = {
    TextRequest: ReasoningRequest,
    StrictCallsRequest: ReasoningWithStrictCalls,
    ConstrainedRequest: ReasoningThenConstrained,
}
