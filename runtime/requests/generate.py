"""Turns one sequence's sampled tokens into text, until a stop or a limit."""

import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Protocol

from sglang_repro.protocol import GenerateRequest, Generation, TokenLogprob, Usage
from sglang_repro.runtime.requests.detokenizer import MAX_CONTEXT, Detokenizer
from sglang_repro.runtime.requests.request import Request
from sglang_repro.runtime.requests.stops import StopScanner, compile_stops
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, SamplerOutput
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class Decode(Protocol):
    def __call__(self, ids: list[int], *, specials: bool = False) -> str: ...


class TextRequest(Request[Generation]):
    def __init__(
        self,
        request: GenerateRequest,
        prompt: list[int],
        eos_ids: frozenset[int],
        decode: Decode,
        marks: Mapping[int, str],
    ) -> None:
        """`marks` are special tokens that the text keeps."""
        first = len(prompt) if request.prompt_logprobs_from is None else request.prompt_logprobs_from
        targets: dict[int, tuple[int, ...]] = {at: (prompt[at + 1],) for at in range(first, len(prompt) - 1)}
        alternatives = request.alternatives if request.logprobs else None
        self._sequence = TokenSequence(prompt, request.sampling, targets, alternatives)
        super().__init__([self._sequence])
        self._prompt, self._marks = tuple(prompt), marks
        sampling = request.sampling
        self._end_tokens = (frozenset() if sampling.ignore_eos else eos_ids).union(sampling.stop_token_ids)
        self._sequence.end_tokens = tuple(self._end_tokens)
        self._decode, self._detokenizer = decode, Detokenizer(decode, text_tokens(prompt))
        self._stops = StopScanner(sampling.stop, patterns=compile_stops(sampling.stop_regex))
        self._prompt_logprobs: list[TokenLogprob] = []
        if first < len(prompt):
            self._prompt_text = Detokenizer(partial(decode, specials=True), text_tokens(prompt[:first]))
            self._note_prompt_token(TokenLogprob(prompt[first], None))
        self._output: list[int] = []
        self._output_logprobs: list[TokenLogprob] = []
        self._first_token_at: float | None = None
        self._finish_reason: Literal["stop", "length"] | None = None
        self._matched: str | int | None = None

    def _wait_for(self, machine: Future[Any]) -> None:
        self.compiling = machine
        if not machine.done():  # However this request is dropped, it stops waiting.
            weakref.finalize(self, machine.cancel)

    def process_output(
        self, sequence: TokenSequence, chunk: Chunk, outputs: list[SamplerOutput], now: float
    ) -> bool:
        for output in outputs:
            if output.token is None:
                self._note_prompt_token(output.logprobs[0])
                continue
            if self._first_token_at is None:
                self._first_token_at = now
            self._append(output.token, output.logprobs[0] if output.logprobs else None)
        if sequence.sampling.max_new_tokens > 0:
            return self._finish_reason is not None
        self._finish_reason = self._finish_reason or "length"
        return chunk.end == len(sequence.tokens)

    def _note_prompt_token(self, entry: TokenLogprob) -> None:
        self._prompt_logprobs.append(_add_spelled(self._prompt_text, entry))

    def _append(self, token: int, entry: TokenLogprob | None) -> None:
        self._sequence.tokens.append(token)
        self._output.append(token)
        at_eos = token in self._end_tokens
        at_end = at_eos or not self._sequence.outputs_left
        others = {} if entry is None else _alternative_texts(self._detokenizer, entry)
        text = "" if at_eos else self._detokenizer.add(token) or self._marks.get(token, "")
        text += self._detokenizer.rest() if at_end else ""
        if entry is not None:
            self._output_logprobs.append(spelled(entry, text, others.__getitem__))
        self._stops.add(text, may_stop=self._is_long_enough)
        if (stops := self._sequence.sampling.stop) and not (text or at_eos or self._decode([token])):
            special = self._decode([token], specials=True)
            if any(special in stop for stop in stops):
                self._stops.add(special, is_shown=False, may_stop=self._is_long_enough)
        if self._stops.matched is not None:
            self._finish("stop", self._stops.matched)
        elif at_eos:
            self._finish("stop", token)
        elif at_end:
            self._finish("length")

    @property
    def _is_long_enough(self) -> bool:
        """For the latest token to be part of a stop."""
        return len(self._output) > self._sequence.sampling.min_new_tokens

    def _finish(self, reason: Literal["stop", "length"], matched: str | int | None = None) -> None:
        self._stops.finish()
        self._finish_reason, self._matched = reason, matched

    def reply(self) -> Generation:
        return Generation(
            text=self._stops.text,
            finish_reason=self._finish_reason,
            usage=Usage(len(self._prompt), self._sequence.cached_tokens, len(self._output)),
            prompt_ids=self._prompt,
            output_ids=tuple(self._output),
            matched_stop=self._matched,
            prompt_logprobs=tuple(self._prompt_logprobs),
            output_logprobs=tuple(self._output_logprobs),
            first_token_at=self._first_token_at,
        )


def text_tokens(keys: list[int]) -> list[int]:
    """The end of a prompt, without the keys of images."""
    return [key for key in keys[-MAX_CONTEXT:] if key >= 0]


def spelled(entry: TokenLogprob, text: str, text_of: Callable[[int], str]) -> TokenLogprob:
    """With its own text, and that of each alternative."""
    others = tuple(
        replace(other, text=text if other.token == entry.token else text_of(_id(other)))
        for other in entry.alternatives
    )
    return replace(entry, text=text, alternatives=others)


def _add_spelled(detokenizer: Detokenizer, entry: TokenLogprob) -> TokenLogprob:
    others = _alternative_texts(detokenizer, entry)
    return spelled(entry, detokenizer.add(_id(entry)), others.__getitem__)


def _alternative_texts(before: Detokenizer, entry: TokenLogprob) -> dict[int, str]:
    return {_id(other): before.peek(_id(other)) for other in entry.alternatives}


def _id(entry: TokenLogprob) -> int:
    assert entry.token is not None
    return entry.token
