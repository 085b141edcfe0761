"""Generation under a regex or schema: masks where the model has a choice, and jumps where it has none."""

import codecs
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from sglang_repro.protocol import Generation, TokenLogprob, common_prefix_length
from sglang_repro.runtime.constrained.machine import Machine, whole_characters
from sglang_repro.runtime.requests.generate import TextRequest, spelled
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, SamplerOutput
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.sequence import NO_OUTPUT, TokenSequence


@dataclass(frozen=True)
class Jumping:
    enabled: bool
    """Without it the same tokens are forced, one for each forward pass."""
    retokenises: bool


class ConstrainedRequest(TextRequest):
    """Its text comes from the tokens' bytes, which the machine has checked, and not from the detokenizer."""

    def __init__(self, machine: Future[Machine], jumping: Jumping, *generation: Any) -> None:
        super().__init__(*generation)
        self._wait_for(machine)
        self._compiled = machine
        self._jumping = jumping
        self._limit = self._sequence.sampling.max_new_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._due: deque[int] = deque()
        """Forced tokens that are not in the output yet."""
        self._repeated = 0
        """After retokenising: how many characters the next tokens spell that are in the text already."""
        self._starts_forced = False

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler, self._machine = scheduler, self._compiled.result()
        self._vocabulary = self._machine.vocabulary
        self._matcher = self._machine.matcher()
        self._stops.may_end = self._machine.matches
        if self._limit:
            self._begin()

    def _begin(self) -> None:
        self._go_on()
        self._starts_forced = bool(self._output)
        if self._finish_reason:  # The model has nothing to add, and computes the prompt alone.
            del self._sequence.tokens[len(self._prompt) :]
            self._sequence.sampling = NO_OUTPUT

    def process_output(
        self, sequence: TokenSequence, chunk: Chunk, outputs: list[SamplerOutput], now: float
    ) -> bool:
        finished = super().process_output(sequence, chunk, outputs, now)
        if finished and self._output and self._first_token_at is None:
            self._first_token_at = now
        return finished

    def reply(self) -> Generation:
        reply = replace(super().reply(), starts_forced=self._starts_forced)
        if (
            self._jumping.retokenises and not self._finish_reason
        ):  # Its tokens may still change; its text not.
            return replace(
                reply, output_ids=(), output_logprobs=(), usage=replace(reply.usage, output_tokens=0)
            )
        return reply

    def _append(self, token: int, entry: TokenLogprob | None) -> None:
        if self._due:
            self._take_forced()
        else:
            # A stop token that is ordinary text counts only where the pattern may end.
            ends = token in self._end_tokens and self._matcher.may_end()
            if not ends:
                self._matcher.advance([token])
            self._take(token, entry, ends=ends)
        self._go_on()

    def _go_on(self) -> None:
        """Take what is forced, and then either end or say what the model may sample."""
        if not (self._finish_reason or self._due or self._matcher.must_end()):
            self._due.extend(self._retokenised() if self._jumping.retokenises else self._appended())
        before = len(self._sequence.tokens)
        while self._due and not self._finish_reason and (self._jumping.enabled or self._is_rewriting()):
            self._take_forced()
        if self._jumping.enabled:
            self._scheduler.counts.jumped_tokens += max(0, len(self._sequence.tokens) - before)
        if not self._finish_reason and not self._due and self._matcher.must_end():
            self._finish("stop")
        if not self._finish_reason:
            self._sequence.allowed = self._mask()

    def _appended(self) -> list[int]:
        tokens = self._matcher.forced_tokens()
        self._matcher.advance(tokens)
        return tokens

    def _retokenised(self) -> list[int]:
        """The paper's way. Goes back to the first token that the tokenizer would write otherwise."""
        written = self._vocabulary.spell(self._output)
        whole = whole_characters(written + self._matcher.forced_bytes())
        if len(whole) <= len(written):
            return []
        appended = self._vocabulary.encode(whole[len(written) :])
        self._matcher.advance(appended)
        tokens = self._vocabulary.encode(whole)
        if len(self._vocabulary.spell(tokens[: self._limit])) <= len(written):  # The limit would undo text.
            return appended
        keep = common_prefix_length(self._output, tokens)
        del self._output[keep:], self._output_logprobs[keep:]
        self._decoder.reset()
        kept = self._decoder.decode(self._vocabulary.spell(self._output))
        self._repeated = len(whole_characters(written).decode()) - len(kept)
        return tokens[keep:]

    def _is_rewriting(self) -> bool:
        return self._repeated > 0 or len(self._sequence.tokens) > len(self._prompt) + len(self._output)

    def _take_forced(self) -> None:
        token = self._due.popleft()
        certain = TokenLogprob(token, 0.0, forced=True)
        wanted = self._sequence.alternatives
        self._take(
            token, None if wanted is None else replace(certain, alternatives=(certain,) * bool(wanted))
        )

    def _take(self, token: int, entry: TokenLogprob | None, *, ends: bool = False) -> None:
        position = len(self._prompt) + len(self._output)
        if position < len(self._sequence.tokens):
            self._scheduler.rewrite(self._sequence, position, [token])
        else:
            self._sequence.tokens.append(token)
        self._output.append(token)

        pending = self._decoder.getstate()[0]
        text = "" if ends else self._decoder.decode(self._vocabulary.tokens[token])
        if entry is not None:
            self._output_logprobs.append(spelled(entry, text, self._peek(pending)))
        self._stops.add(text[self._repeated :], may_stop=self._is_long_enough)
        self._repeated = max(0, self._repeated - len(text))
        if self._stops.matched is not None:
            self._finish("stop", self._stops.matched)
        elif ends:
            self._finish("stop", token)
        elif len(self._output) == self._limit:
            self._finish("stop" if not self._due and self._matcher.must_end() else "length")

    def _peek(self, pending: bytes) -> Callable[[int], str]:
        return lambda token: (pending + self._vocabulary.tokens[token]).decode(errors="ignore")

    def _mask(self) -> bytes:
        if self._due:
            return with_tokens(bytes(len(self._vocabulary.tokens) // 8 + 1), [self._due[0]])
        return with_tokens(self._matcher.allowed(), self._end_tokens if self._matcher.may_end() else ())


def with_tokens(mask: bytes, tokens: Iterable[int]) -> bytes:
    wider = bytearray(mask)
    for token in tokens:
        wider[token // 8] |= 1 << token % 8
    return bytes(wider)
