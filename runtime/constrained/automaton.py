"""A compressed FSM on a model's vocabulary. A state's mask and jump are worked out when it is first met."""

from dataclasses import dataclass
from itertools import accumulate, takewhile

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from sglang_repro.runtime.constrained.fsm import DEAD, START, CompressedFSM
from sglang_repro.runtime.constrained.machine import whole_characters
from sglang_repro.runtime.constrained.vocabulary import Vocabulary
from sglang_repro.runtime.constrained.worker import Worker

KEPT_STATES = 512


class AutomatonMachine:
    def __init__(self, regex: str, vocabulary: Vocabulary, worker: Worker) -> None:
        self.fsm = CompressedFSM(regex, alphabet=vocabulary.byte_tokens, _worker=worker)
        self.vocabulary = vocabulary
        self._masks: LRUCache[int, bytes] = LRUCache(KEPT_STATES)
        self._jumps: LRUCache[int, list[int]] = LRUCache(KEPT_STATES)

    def matcher(self) -> "AutomatonMatcher":
        return AutomatonMatcher(self)

    def matches(self, text: str) -> bool:
        return self.fsm.accepting[self.fsm.walk(START, text.encode())]

    def mask(self, state: int) -> bytes:
        if state not in self._masks:
            self._masks[state] = np.packbits(self._fitting(state), bitorder="little").tobytes()
        return self._masks[state]

    def jump(self, state: int) -> list[int]:
        if state not in self._jumps:
            forced = self.fsm.forced(state)
            tokens, certain = self.vocabulary.encode(whole_characters(forced)), self._unspanned(state, forced)
            ends = accumulate(len(self.vocabulary.tokens[token]) for token in tokens)
            self._jumps[state] = tokens[: len(list(takewhile(lambda end: end <= certain, ends)))]
        return self._jumps[state]

    def _fitting(self, state: int) -> NDArray[np.bool_]:
        """Walks all tokens at once, a byte at a time, dropping those that end or leave the automaton."""
        vocabulary = self.vocabulary
        fits = np.zeros(len(vocabulary.tokens), dtype=np.bool_)
        tokens = np.flatnonzero(vocabulary.lengths)
        states, depth = np.full(len(tokens), state), 0
        while len(tokens):
            states = self.fsm.table[states, vocabulary.joined[vocabulary.starts[tokens] + depth]]
            depth += 1
            tokens, states = tokens[states != DEAD], states[states != DEAD]
            goes_on = vocabulary.lengths[tokens] > depth
            fits[tokens[~goes_on]] = True
            tokens, states = tokens[goes_on], states[goes_on]
        return fits

    def _unspanned(self, state: int, forced: bytes) -> int:
        """The first place in the forced text from which an allowed token could reach past its end."""
        for at in range(max(0, len(forced) - int(self.vocabulary.lengths.max())), len(forced)):
            if self.vocabulary.has_longer(forced[at:]):
                fits = self._fitting(self.fsm.walk(state, forced[:at]))
                if (self.vocabulary.lengths[fits] > len(forced) - at).any():
                    return at
        return len(forced)


@dataclass
class AutomatonMatcher:
    machine: AutomatonMachine
    state: int = START

    def advance(self, tokens: list[int]) -> None:
        self.state = self.machine.fsm.walk(self.state, self.machine.vocabulary.spell(tokens))

    def allowed(self) -> bytes:
        return self.machine.mask(self.state)

    def may_end(self) -> bool:
        return self.machine.fsm.accepting[self.state]

    def must_end(self) -> bool:
        return self.machine.fsm.is_final(self.state)

    def forced_bytes(self) -> bytes:
        return self.machine.fsm.forced(self.state)

    def forced_tokens(self) -> list[int]:
        return self.machine.jump(self.state)
