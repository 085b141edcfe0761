"""JSON Schemas, and patterns too large for a whole automaton, through llguidance."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from sglang_repro.protocol import Unsupported
from sglang_repro.runtime.constrained.grammar_builder import Grammar, Tokens, start_matcher
from sglang_repro.runtime.constrained.json_keys import JsonKeys
from sglang_repro.runtime.constrained.vocabulary import Vocabulary

T = TypeVar("T")

_NO_KEY = "the constraint cannot be followed: it leaves no key that the object does not have already"


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(Tokens(vocabulary.tokens, vocabulary.encode)))


class GrammarMachine:
    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, tokenizer: LLTokenizer) -> None:
        self.vocabulary, self._guards_keys = vocabulary, grammar.guards_keys
        self._new_matcher = partial(start_matcher, tokenizer, grammar.text)
        self._start = self._new_matcher()
        self.matcher().allowed()  # Some grammars prove too complex only here.

    def restart(self) -> LLMatcher:
        """Copies of a matcher share a lexer, which stays broken after an error. Replace it for them all."""
        self._start = self._new_matcher()
        return self._new_matcher()

    def matcher(self) -> "GrammarMatcher":
        return (KeyGuardingMatcher if self._guards_keys else GrammarMatcher)(self, self._start.deep_copy())

    def matches(self, text: str) -> bool:
        matcher, tokens = self._start.deep_copy(), self.vocabulary.encode(text.encode())
        fits = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
        return fits and not (self._guards_keys and JsonKeys().after(text.encode()) is None)


class GrammarMatcher:
    """On an error llguidance just stops, which would pass for the end of a match. So answers are checked."""

    def __init__(self, machine: GrammarMachine, matcher: LLMatcher) -> None:
        self._machine, self._matcher = machine, matcher
        self._asked: list[Callable[[LLMatcher], object]] = []
        self._is_alone = False

    def advance(self, tokens: list[int]) -> None:
        self._ask(methodcaller("consume_tokens", tokens[:]))

    def allowed(self) -> bytes:
        return self._ask(LLMatcher.compute_bitmask)

    def may_end(self) -> bool:
        return self._ask(LLMatcher.is_accepting)

    def must_end(self) -> bool:
        return self._ask(LLMatcher.is_stopped)

    def forced_bytes(self) -> bytes:
        return self._ask(LLMatcher.compute_ff_bytes)

    def forced_tokens(self) -> list[int]:
        return self._ask(LLMatcher.compute_ff_tokens)

    def _ask(self, question: Callable[[LLMatcher], T]) -> T:
        answer = question(self._matcher)
        if self._matcher.is_error() and not self._is_alone:  # It may be another request's: so try alone.
            self._matcher, self._is_alone = self._machine.restart(), True
            for earlier in self._asked:
                earlier(self._matcher)
            answer = question(self._matcher)
        self._asked.append(question)
        if self._matcher.is_error():
            raise Unsupported(
                f"the constraint cannot be followed: {self._matcher.get_error().splitlines()[0]}"
            )
        return answer


class KeyGuardingMatcher(GrammarMatcher):
    def __init__(self, machine: GrammarMachine, matcher: LLMatcher) -> None:
        super().__init__(machine, matcher)
        self._vocabulary, self._keys = machine.vocabulary, JsonKeys()

    def advance(self, tokens: list[int]) -> None:
        super().advance(tokens)
        if (keys := self._keys.after(self._vocabulary.spell(tokens))) is None:
            raise Unsupported(_NO_KEY)
        self._keys = keys

    def allowed(self) -> bytes:
        mask = np.unpackbits(np.frombuffer(super().allowed(), np.uint8), bitorder="little")
        suspects = mask[: len(self._vocabulary.tokens)]
        if not (self._keys.escape and self._keys.key):
            suspects = suspects & self._vocabulary.has_quote_or_backslash
        for token in np.flatnonzero(suspects).tolist():
            mask[token] = self._keys.after(self._vocabulary.tokens[token]) is not None
        if not mask.any():
            raise Unsupported(_NO_KEY)
        return np.packbits(mask, bitorder="little").tobytes()
