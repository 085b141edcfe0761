"""Compiles constraints on threads of its own, and keeps the latest machines."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from cachetools import LRUCache
from llguidance import LLTokenizer

from sglang_repro.protocol import SamplingParams
from sglang_repro.runtime.constrained.automaton import AutomatonMachine
from sglang_repro.runtime.constrained.fsm import TooLarge
from sglang_repro.runtime.constrained.grammar import (
    GrammarMachine,
    grammar_tokenizer,
    regex_grammar,
    schema_grammar,
)
from sglang_repro.runtime.constrained.machine import Machine
from sglang_repro.runtime.constrained.vocabulary import Vocabulary

KEPT_MACHINES = 64
THREADS = 4


class ConstraintCompiler:
    def __init__(
        self, make_vocabulary: Callable[[], Vocabulary], *, caches: bool, in_background: bool
    ) -> None:
        self._make_vocabulary = make_vocabulary
        self._caches = caches
        self._threads = ThreadPoolExecutor(THREADS, "compiler") if in_background else None
        self._machines: LRUCache[tuple[str | None, str | None], Future[Machine]] = LRUCache(KEPT_MACHINES)
        self._cache_lock = threading.Lock()
        self._vocabulary_lock = threading.RLock()

    @property
    def vocabulary(self) -> Vocabulary:
        """Built for the first constraint, so that an engine which gets none does not pay for it."""
        with self._vocabulary_lock:
            return self._vocabulary

    def compile(self, sampling: SamplingParams) -> Future[Machine]:
        """Requests with the same constraint share one compilation."""
        key = (sampling.regex, sampling.json_schema)
        with self._cache_lock:
            if key in self._machines:
                return self._machines[key]
            machine: Future[Machine] = Future()
            machine.set_running_or_notify_cancel()  # So that no one request can cancel it.
            if self._caches:
                self._machines[key] = machine

        def work() -> None:
            try:
                machine.set_result(self._build(*key))
            except Exception as error:
                with self._cache_lock:
                    self._machines.pop(key, None)
                machine.set_exception(error)

        if self._threads is None:
            work()
        else:
            self._threads.submit(work)
        return machine

    def _build(self, regex: str | None, json_schema: str | None) -> Machine:
        if regex is None:
            grammar = schema_grammar(json_schema or "")
        else:
            try:
                return AutomatonMachine(regex, self.vocabulary)
            except TooLarge:
                grammar = regex_grammar(regex)
        with self._vocabulary_lock:
            tokenizer = self._grammar_tokenizer
        return GrammarMachine(grammar, self.vocabulary, tokenizer)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self._make_vocabulary()

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._vocabulary)
