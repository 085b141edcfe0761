"""What the engine's core needs of any call."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from sglang_repro.protocol import finished
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.scheduling.step import Chunk, Reading

Reply = TypeVar("Reply")


class Call(ABC, Generic[Reply]):
    def __init__(self, sequences: list[TokenSequence]) -> None:
        self.sequences = sequences
        self.future: Future[Reply] = Future()
        self.ready: Future[Any] = finished()
        """The call joins the engine once this is done."""
        self.request: Any = None
        """What it was made from, so that a replica can make it again."""

    def start(self, scheduler: Scheduler) -> None:
        """Runs on the engine's thread, just before the sequences are added."""

    @abstractmethod
    def absorb(self, sequence: TokenSequence, chunk: Chunk, readings: list[Reading], now: float) -> bool:
        """Take in what a step read for one sequence. Returns whether that sequence is finished."""

    @abstractmethod
    def reply(self) -> Reply: ...


class HintCall(Call[None]):
    """Computes a prefix, and nothing more."""

    def __init__(self, prefix: list[int]) -> None:
        super().__init__([TokenSequence(prefix, is_hint=True)])

    def absorb(self, sequence: TokenSequence, chunk: Chunk, readings: list[Reading], now: float) -> bool:
        return chunk.end == len(sequence.tokens)

    def reply(self) -> None:
        return None
