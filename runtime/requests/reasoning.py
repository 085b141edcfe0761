"""Requests to a model that thinks before it answers."""

import codecs
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sglang_repro.protocol import Generation, ReasoningParser, TokenLogprob
from sglang_repro.runtime.constrained.machine import Machine
from sglang_repro.runtime.requests.constrained import ConstrainedRequest, Jumping, with_tokens
from sglang_repro.runtime.requests.generate import TextRequest, spelled
from sglang_repro.runtime.requests.tool_calls import StrictCallsRequest


class Thinking(NamedTuple):
    parser: ReasoningParser
    prompt: str
    header: str
    """What opens an assistant's turn in that prompt."""


class ReasoningRequest(TextRequest):
    def __init__(self, thinking: Thinking, *generation: Any) -> None:
        super().__init__(*generation)
        self._thinking = thinking

    def reply(self) -> Generation:
        whole, (parser, prompt, header) = super().reply(), self._thinking
        is_final = whole.finish_reason is not None
        reasoning, text = parser.split(whole.text, prompt=prompt, header=header, is_final=is_final)
        is_thinking = not text and parser.end not in whole.text
        return replace(whole, text=text, reasoning=reasoning, is_thinking=is_thinking)


class ReasoningWithStrictCalls(ReasoningRequest, StrictCallsRequest):
    pass


class ThinkingFirst(ConstrainedRequest):
    """The model writes freely until it closes its thinking, and only then under the pattern.

    Where the prompt leaves it open whether to think, the first token decides: the tag's, or the pattern's.
    """

    def __init__(
        self, thinking: Thinking, machine: Future[Machine], jumping: Jumping, *generation: Any
    ) -> None:
        # Retokenising would take in the thinking too.
        super().__init__(machine, replace(jumping, retokenises=False), *generation)
        self._thinking, self._parser = thinking, thinking.parser
        self._tags = {
            token: tag for token, tag in self._marks.items() if tag in (self._parser.start, self._parser.end)
        }
        stage = self._parser.stage_after(thinking.prompt, thinking.header)
        self._is_thinking, self._is_undecided = stage in ("opened", "thinking"), stage == "undecided"
        self._opening: deque[int] = deque()
        """The tokens of the opening tag that are still to come."""
        self._thought, self._thought_decoder = "", codecs.getincrementaldecoder("utf-8")("replace")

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
        self._output.append(token)
        peek = self._peek(self._thought_decoder.getstate()[0])
        spelling = self._tags.get(token, "").encode() or self._vocabulary.tokens[token]
        text = self._thought_decoder.decode(spelling)
        if entry is not None:
            self._output_logprobs.append(spelled(entry, text, peek))
        self._thought += text
        if self._opening:
            self._opening.popleft()
        self._is_thinking = self._parser.end not in self._thought[-len(text + self._parser.end) :]
        if len(self._output) == self._limit:
            self._finish("length")
        elif not self._is_thinking:
            self._go_on()
        elif self._opening:
            self._sequence.allowed = with_tokens(bytes(len(self._free)), [self._opening[0]])
        else:
            self._sequence.allowed = self._free

    def reply(self) -> Generation:
        (parser, prompt, header), is_final = self._thinking, self._finish_reason is not None
        reasoning, _ = parser.split(self._thought, prompt=prompt, header=header, is_final=is_final)
        return replace(super().reply(), reasoning=reasoning)
