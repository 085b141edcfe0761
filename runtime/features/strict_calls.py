"""Free text in which the model may call tools. A call of a strict tool, once begun, keeps to its schema."""

from dataclasses import replace

import regex

from sglang_repro.protocol import GenerateRequest, TokenLogprob
from sglang_repro.runtime.constrained.machine import Matcher
from sglang_repro.runtime.requests.generate import Decoding, TextRequest
from sglang_repro.runtime.scheduling.scheduler import Scheduler

LONGEST_TRIGGER = 1024


class StrictCallsRequest(TextRequest):
    def __init__(self, request: GenerateRequest, prompt: list[int], decoding: Decoding) -> None:
        super().__init__(request, prompt, decoding)
        calls = request.tool_calls
        assert calls is not None
        self._compiled = self._compile(str(calls.grammar), request, decoding)
        self._matcher: Matcher | None = None
        self._triggers = [
            (regex.compile(pattern.encode()), start.encode()) for pattern, start in calls.triggers
        ]
        self._tail = b""
        """The end of the text since the last call, with that call's last token."""

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler, self._machine = scheduler, self._compiled.result()
        self._vocabulary = self._machine.vocabulary
        # A mask, though it allows all: drafting and overlap then expect that the next one may not.
        self._sequence.allowed = self._anything = b"\xff" * (len(self._vocabulary.tokens) // 8 + 1)

    def _append(self, token: int, entry: TokenLogprob | None) -> None:
        if self._matcher is not None:
            self._matcher.advance([token])
            super()._append(token, entry)
        elif (fitting := self._until_misfit(token)) is None:
            super()._append(token, entry)
        else:
            self._scheduler.rewrite(self._sequence, len(self._sequence.tokens), [])
            for part in self._vocabulary.encode(fitting):
                if not self._finish_reason:
                    super()._append(part, entry and replace(entry, token=part, alternatives=()))
        if self._matcher is not None and self._matcher.may_end():
            self._matcher, self._tail = None, self._vocabulary.tokens[token]
        self._sequence.allowed = self._anything if self._matcher is None else self._matcher.allowed()

    def _until_misfit(self, token: int) -> bytes | None:
        """Looks for a trigger. If the token runs on past one and breaks the schema, its part before that."""
        data = self._marks.get(token, "").encode() or self._vocabulary.tokens[token]
        is_special = not self._vocabulary.tokens[token]
        self._tail = self._tail[-LONGEST_TRIGGER:] + data
        for pattern, start in self._triggers:
            if found := pattern.search(self._tail):
                self._matcher = matcher = self._machine.matcher()
                matcher.advance(self._vocabulary.encode(found.expand(start)))
                for at in range(len(data) - len(self._tail) + found.end(), len(data)):
                    part = token if is_special else self._vocabulary.byte_tokens[data[at]]
                    # Where text is forced, the mask has only the tokenizer's first token of it.
                    is_forced = not is_special and matcher.forced_bytes().startswith(data[at : at + 1])
                    if not (is_forced or matcher.allowed()[part // 8] >> part % 8 & 1):
                        return data[:at]
                    matcher.advance([part])
                    if is_special:
                        break
                break
        return None
