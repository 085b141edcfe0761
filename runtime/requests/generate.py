"""Turns one sequence's sampled tokens into text, until a stop or a limit."""

import weakref
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.protocol import GenerateRequest, Generation, SamplingParams, TokenLogprob, Usage
from sglang_repro.runtime.constrained.compiler import ConstraintCompiler
from sglang_repro.runtime.constrained.machine import Machine
from sglang_repro.runtime.requests.detokenizer import MAX_CONTEXT, ByteDetokenizer, Detokenizer
from sglang_repro.runtime.requests.request import Request
from sglang_repro.runtime.requests.stops import StopScanner, compile_stops
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, SamplerOutput
from sglang_repro.runtime.scheduling.sequence import TokenSequence


@dataclass(frozen=True)
class Decoding:
    """What an engine gives every request that writes text."""

    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    compiler: ConstraintCompiler
    jumps: bool = True
    """Whether forced text is appended at once. If not, each forced token takes a forward pass."""
    retokenises: bool = False


class TextRequest(Request[Generation]):
    """Its subclasses are all built from the same three arguments."""

    def __init__(self, request: GenerateRequest, prompt: list[int], decoding: Decoding) -> None:
        first = len(prompt) if request.prompt_logprobs_from is None else request.prompt_logprobs_from
        targets: dict[int, tuple[int, ...]] = {at: (prompt[at + 1],) for at in range(first, len(prompt) - 1)}
        alternatives = request.alternatives if request.logprobs else None
        self._sequence = TokenSequence(prompt, request.sampling, targets, alternatives)
        super().__init__([self._sequence])
        sampling, tokenizer = request.sampling, decoding.tokenizer
        self._prompt, self._limit = tuple(prompt), sampling.max_new_tokens
        self._marks = tokenizer.marks(request.tool_calls.marks) if request.tool_calls else {}
        """Special tokens that the text keeps."""
        stop_ids = frozenset(map(int, sampling.stop_token_ids))  # NumPy's would overflow as bits of a mask.
        self._end_tokens = stop_ids if sampling.ignore_eos else stop_ids | decoding.eos_ids
        self._sequence.sampler_state.end_tokens = tuple(self._end_tokens)
        self._decode = decode = tokenizer.decode
        self._detokenizer: Detokenizer | ByteDetokenizer = Detokenizer(decode, text_tokens(prompt))
        self._stops = StopScanner(sampling.stop, patterns=compile_stops(sampling.stop_regex))
        self._prompt_logprobs: list[TokenLogprob] = []
        if first < len(prompt):
            self._prompt_text = Detokenizer(partial(decode, specials=True), text_tokens(prompt[:first]))
            self._note_prompt_token(TokenLogprob(prompt[first], None))
        self._output: list[int] = []
        self._output_logprobs: list[TokenLogprob] = []
        self._first_token_at: float | None = None
        self._token_times, self._timed_chunk = array("d"), -1
        self._finish_reason: Literal["stop", "length"] | None = None
        self._matched: str | int | None = None

    def _compile(
        self, constraint: SamplingParams | str, request: GenerateRequest, decoding: Decoding
    ) -> Future[Machine]:
        self.compiling = machine = decoding.compiler.compile(constraint, request.origin.namespace)
        if not machine.done():  # However this request is dropped, it stops waiting.
            weakref.finalize(self, machine.cancel)
        return machine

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
            if chunk.start != self._timed_chunk:  # Accepted guesses come with the token before them.
                self._token_times.append(now)
                self._timed_chunk = chunk.start
        if sequence.sampling.max_new_tokens > 0:
            return self._finish_reason is not None
        self._finish_reason = self._finish_reason or "length"
        self._first_token_at = now if self._output else None  # A constraint may have forced all of it.
        return chunk.end == len(sequence.tokens)

    @property
    def plain_tokens(self) -> int:
        sequence, sampling = self._sequence, self._sequence.sampling
        is_watched = self.streams or sampling.stop or sampling.stop_regex or sampling.stop_token_ids
        is_plain = type(self) is TextRequest and sequence.sampler_state.alternatives is None
        return sequence.outputs_left - 1 if is_plain and self._output and not is_watched else 0

    def extend(self, tokens: list[int], times: Sequence[float]) -> None:
        assert isinstance(self._detokenizer, Detokenizer)
        self._sequence.tokens += tokens
        self._output += tokens
        self._token_times.extend(times)
        self._stops.add(self._detokenizer.add(*tokens))

    def _note_prompt_token(self, entry: TokenLogprob) -> None:
        others = _alternative_texts(self._prompt_text, entry)
        self._prompt_logprobs.append(_with_texts(entry, self._prompt_text.add(_id(entry)), others))

    def _append(self, token: int, entry: TokenLogprob | None) -> None:
        """Take a token that the sampler has picked."""
        self._sequence.tokens.append(token)
        is_end = token in self._end_tokens
        text = self._write(token, entry, is_end=is_end)
        self._stops.add(text, may_stop=self._is_long_enough)
        if (stops := self._sequence.sampling.stop) and not (text or is_end or self._decode([token])):
            special = self._decode([token], specials=True)
            if any(special in stop for stop in stops):
                self._stops.add(special, is_shown=False, may_stop=self._is_long_enough)
        self._finish_if_due(token, is_end=is_end)

    def _write(self, token: int, entry: TokenLogprob | None, *, is_end: bool = False) -> str:
        """Add a token to the output, and return its text. Every output token comes through here."""
        self._output.append(token)
        others = {} if entry is None else _alternative_texts(self._detokenizer, entry)
        text = "" if is_end else self._detokenizer.add(token) or self._marks.get(token, "")
        if is_end or len(self._output) == self._limit:
            text += self._detokenizer.rest()
        if entry is not None:
            self._output_logprobs.append(_with_texts(entry, text, others))
        return text

    def _finish_if_due(self, token: int, *, is_end: bool) -> None:
        if is_end or self._stops.matched:
            self._finish("stop", token)
        elif len(self._output) == self._limit:
            self._finish("stop" if self._is_complete() else "length")

    def _is_complete(self) -> bool:
        """Whether nothing could follow the output anyway."""
        return False

    @property
    def _is_long_enough(self) -> bool:
        """Whether the output is past `min_new_tokens`, so that its latest token may be part of a stop."""
        return len(self._output) > self._sequence.sampling.min_new_tokens

    def _finish(self, reason: Literal["stop", "length"], matched: str | int | None = None) -> None:
        self._stops.finish()
        stop = self._stops.matched
        self._finish_reason, self._matched = ("stop", stop) if stop else (reason, matched)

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
            token_times=self._token_times,
            service=self.service() if self._finish_reason else None,
        )


def text_tokens(keys: list[int]) -> list[int]:
    """The end of a prompt, without the keys of images."""
    return [key for key in keys[-MAX_CONTEXT:] if key >= 0]


def _with_texts(entry: TokenLogprob, text: str, others: Mapping[int, str]) -> TokenLogprob:
    """With its own text, and that of each alternative."""
    texts = {**others, _id(entry): text}
    alternatives = tuple(replace(other, text=texts[_id(other)]) for other in entry.alternatives)
    return replace(entry, text=text, alternatives=alternatives)


def _alternative_texts(before: Detokenizer | ByteDetokenizer, entry: TokenLogprob) -> dict[int, str]:
    return {_id(other): before.peek(_id(other)) for other in entry.alternatives}


def _id(entry: TokenLogprob) -> int:
    assert entry.token is not None
    return entry.token
