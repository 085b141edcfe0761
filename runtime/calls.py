"""A request in flight: the sequences that it needs, and how their readings become its reply."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from sglang_repro.protocol import (
    GenerateRequest,
    Generation,
    OptionScore,
    SamplingParams,
    Scores,
    TokenLogprob,
    Usage,
)
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.scheduling.step import Chunk, Reading
from sglang_repro.runtime.text.detokenizer import Detokenizer
from sglang_repro.runtime.text.stops import StopScanner

Reply = TypeVar("Reply")


class Call(ABC, Generic[Reply]):
    def __init__(self, sequences: list[TokenSequence]) -> None:
        self.sequences = sequences
        self.future: Future[Reply] = Future()

    @abstractmethod
    def absorb(self, sequence: TokenSequence, chunk: Chunk, readings: list[Reading], now: float) -> bool:
        """Take in what a step read for one sequence. Returns whether that sequence is finished."""

    @abstractmethod
    def reply(self) -> Reply: ...


class GenerateCall(Call[Generation]):
    def __init__(
        self,
        request: GenerateRequest,
        prompt: list[int],
        sampling: SamplingParams,
        eos_ids: frozenset[int],
        detokenizer: Detokenizer,
        on_progress: Callable[[Generation], None] | None,
    ) -> None:
        first = len(prompt) if request.prompt_logprobs_from is None else max(request.prompt_logprobs_from, 1)
        targets: dict[int, tuple[int, ...]] = {at - 1: (prompt[at],) for at in range(first, len(prompt))}
        alternatives = request.alternatives if request.logprobs else None
        self._sequence = TokenSequence(prompt, sampling, targets, alternatives)
        super().__init__([self._sequence])
        self._prompt = tuple(prompt)
        self._eos_ids = frozenset() if sampling.ignore_eos else eos_ids
        self._detokenizer = detokenizer
        self._stops = StopScanner(sampling.stop)
        self._on_progress = on_progress
        self._prompt_logprobs: list[TokenLogprob] = []
        self._output_logprobs: list[TokenLogprob] = []
        self._first_token_at: float | None = None
        self._finish_reason: Literal["stop", "length"] | None = None
        self._matched: str | int | None = None

    def absorb(self, sequence: TokenSequence, chunk: Chunk, readings: list[Reading], now: float) -> bool:
        for reading in readings:
            if reading.drawn is None:
                self._prompt_logprobs += reading.logprobs
                continue
            if self._first_token_at is None:
                self._first_token_at = now
            self._output_logprobs += reading.logprobs
            self._append(reading.drawn)
            if self._on_progress and not self._finish_reason:
                self._on_progress(self.reply())
        if sequence.sampling.max_new_tokens == 0 and not sequence.uncomputed:
            self._finish_reason = "length"
        return self._finish_reason is not None

    def _append(self, token: int) -> None:
        self._sequence.tokens.append(token)
        at_eos = token in self._eos_ids
        at_end = at_eos or not self._sequence.outputs_left
        text = "" if at_eos else self._detokenizer.add(token)
        self._stops.add(text + self._detokenizer.rest() if at_end else text)
        if self._stops.matched is not None:
            self._finish_reason, self._matched = "stop", self._stops.matched
        elif at_end:
            self._stops.finish()
            self._finish_reason, self._matched = ("stop", token) if at_eos else ("length", None)

    def reply(self) -> Generation:
        output = tuple(self._sequence.tokens[len(self._prompt) :])
        return Generation(
            text=self._stops.text,
            finish_reason=self._finish_reason,
            usage=Usage(len(self._prompt), self._sequence.cached_tokens, len(output)),
            prompt_ids=self._prompt,
            output_ids=output,
            matched_stop=self._matched,
            prompt_logprobs=tuple(self._prompt_logprobs),
            output_logprobs=tuple(self._output_logprobs),
            first_token_at=self._first_token_at,
        )


@dataclass(frozen=True)
class OptionTokens:
    """An option is the first `context_tokens` of the context, followed by `ids`."""

    context_tokens: int
    ids: list[int]


class ScoreCall(Call[Scores]):
    """Scores options with the context computed once.

    One option's sequence, the leader, runs first and reads every option's first token off the context. The
    others then find the context in the cache, and an option of one token needs no sequence at all.
    """

    def __init__(self, context: list[int], options: list[OptionTokens]) -> None:
        self._context, self._options = context, options
        leader = max(range(len(options)), key=lambda index: options[index].context_tokens)
        followers = [index for index, option in enumerate(options) if index != leader and len(option.ids) > 1]

        # For each sequence and position: whose token is read there, as (option, place in the option).
        self._wanted: dict[TokenSequence, dict[int, list[tuple[int, int]]]] = {}
        self._sequence_of: dict[int, TokenSequence] = {}
        for index in [leader, *followers]:
            option = options[index]
            tokens = [(index, place) for place in range(1, len(option.ids))]
            tokens += [(other, 0) for other in range(len(options))] if index == leader else []
            wanted = defaultdict(list)
            for owner, place in tokens:
                wanted[options[owner].context_tokens + place - 1].append((owner, place))
            targets = {at: tuple(options[o].ids[place] for o, place in here) for at, here in wanted.items()}
            # Nothing is read after an option's last token, so that one is never computed.
            sequence = TokenSequence(context[: option.context_tokens] + option.ids[:-1], targets=targets)
            self._wanted[sequence], self._sequence_of[index] = wanted, sequence
        super().__init__(list(self._wanted))
        self._read: dict[tuple[int, int], TokenLogprob] = {}
        self._context_cached = 0

    def absorb(self, sequence: TokenSequence, chunk: Chunk, readings: list[Reading], now: float) -> bool:
        for readout, reading in zip(chunk.readouts, readings, strict=True):
            self._read.update(zip(self._wanted[sequence][readout.position], reading.logprobs, strict=True))
        if sequence is self.sequences[0] and sequence.node is not None:
            self._context_cached = sequence.node.depth
        return not sequence.uncomputed

    def reply(self) -> Scores:
        scores, prompt_tokens, cached_tokens = [], 0, 0
        for index, option in enumerate(self._options):
            logprobs = tuple(self._read[index, place] for place in range(len(option.ids)))
            scores.append(OptionScore(option.context_tokens, logprobs))
            prompt_tokens += option.context_tokens + len(option.ids)
            if index in self._sequence_of:
                cached_tokens += self._sequence_of[index].cached_tokens
            else:  # What a sequence of its own would have found.
                cached_tokens += min(option.context_tokens, self._context_cached)
        return Scores(tuple(scores), Usage(prompt_tokens, cached_tokens, 0), tuple(self._context))
