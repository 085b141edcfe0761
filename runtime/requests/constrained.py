"""Generation under a regex or schema: masks where the model has a choice, and jumps where it has none."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from sglang_repro.protocol import GenerateRequest, Generation, TokenLogprob, common_prefix_length
from sglang_repro.runtime.constrained.machine import whole_characters
from sglang_repro.runtime.requests.detokenizer import ByteDetokenizer
from sglang_repro.runtime.requests.generate import Decoding, TextRequest
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.sequence import NO_OUTPUT


class ConstrainedRequest(TextRequest):
    def __init__(self, request: GenerateRequest, prompt: list[int], decoding: Decoding) -> None:
        super().__init__(request, prompt, decoding)
        grammar = request.tool_calls.grammar if request.tool_calls else None
        self._compiled = self._compile(grammar or request.sampling, request, decoding)
        # A grammar may have special tokens, which text cannot spell.
        self._jumps, self._retokenises = decoding.jumps, decoding.retokenises and not grammar
        self._due: deque[int] = deque()
        """Forced tokens that are not in the output yet."""
        self._repeated = 0
        """After retokenising: how many characters the next tokens spell that are in the text already."""
        self._starts_forced = False

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler, self._machine = scheduler, self._compiled.result()
        self._vocabulary = self._machine.vocabulary
        self._matcher = self._machine.matcher()
        self._restart_text()
        self._stops.may_end = self._machine.matches
        if self._limit:
            self._begin()

    def _restart_text(self) -> None:
        self._detokenizer = ByteDetokenizer(self._vocabulary.tokens, self._marks)

    def _begin(self) -> None:
        self._go_on()
        self._starts_forced = bool(self._output)
        if self._finish_reason:  # The model has nothing to add, and computes the prompt alone.
            del self._sequence.tokens[len(self._prompt) :]
            self._sequence.sampling = NO_OUTPUT

    def reply(self) -> Generation:
        reply = replace(super().reply(), starts_forced=self._starts_forced)
        if self._retokenises and not self._finish_reason:  # Its tokens may still change; its text not.
            return replace(
                reply, output_ids=(), output_logprobs=(), usage=replace(reply.usage, output_tokens=0)
            )
        return reply

    def _append(self, token: int, entry: TokenLogprob | None) -> None:
        if self._due:
            self._take_forced()
        else:
            # A stop token that is ordinary text counts only where the pattern may end.
            is_end = token in self._end_tokens and self._matcher.may_end()
            if not is_end:
                self._matcher.advance([token])
            self._take(token, entry, is_end=is_end)
        self._go_on()

    def _go_on(self) -> None:
        """Take what is forced, and then either end or say what the model may sample."""
        if not (self._finish_reason or self._due or self._matcher.must_end()):
            self._due.extend(self._retokenised() if self._retokenises else self._appended())
        before = len(self._sequence.tokens)
        while self._due and not self._finish_reason and (self._jumps or self._is_rewriting()):
            self._take_forced()
        if self._jumps:
            self._scheduler.counts.jumped_tokens += max(0, len(self._sequence.tokens) - before)
        if not self._finish_reason and self._is_complete():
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
        self._restart_text()
        kept = "".join(map(self._detokenizer.add, self._output))
        self._repeated = len(whole_characters(written).decode()) - len(kept)
        return tokens[keep:]

    def _is_rewriting(self) -> bool:
        return self._repeated > 0 or len(self._sequence.tokens) > len(self._prompt) + len(self._output)

    def _take_forced(self) -> None:
        token = self._due.popleft()
        certain = TokenLogprob(token, 0.0, forced=True)
        wanted = self._sequence.sampler_state.alternatives
        self._take(
            token, None if wanted is None else replace(certain, alternatives=(certain,) * bool(wanted))
        )

    def _take(self, token: int, entry: TokenLogprob | None, *, is_end: bool = False) -> None:
        position = len(self._prompt) + len(self._output)
        if position < len(self._sequence.tokens):
            self._scheduler.rewrite(self._sequence, position, [token])
        else:
            self._sequence.tokens.append(token)
        text = self._write(token, entry, is_end=is_end)
        self._stops.add(text[self._repeated :], may_stop=self._is_long_enough)
        self._repeated = max(0, self._repeated - len(text))
        self._finish_if_due(token, is_end=is_end)

    def _is_complete(self) -> bool:
        return not self._due and self._matcher.must_end()

    def _mask(self) -> bytes:
        if self._due:
            return with_tokens(bytes(len(self._vocabulary.tokens) // 8 + 1), [self._due[0]])
        return with_tokens(self._matcher.allowed(), self._end_tokens if self._matcher.may_end() else ())


def with_tokens(mask: bytes, tokens: Iterable[int]) -> bytes:
    wider = bytearray(mask)
    for token in tokens:
        wider[token // 8] |= 1 << token % 8
    return bytes(wider)
