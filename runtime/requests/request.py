"""What the core needs of any request: its sequences, and what to make of the sampler's outputs for them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from sglang_repro.protocol import Service
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, SamplerOutput
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.sequence import TokenSequence

Reply = TypeVar("Reply")


class Request(ABC, Generic[Reply]):
    streams = False
    """Whether each token gives an output."""
    compiling: Future[Any] | None = None
    """Its constraint, if it has one. `start` would wait for that."""
    source: Any = None
    """What it was made from, so that a replica can make it again."""

    def __init__(self, sequences: list[TokenSequence]) -> None:
        self.sequences = sequences

    def start(self, scheduler: Scheduler) -> None:
        """Runs on the engine's thread, just before the sequences are added."""

    @property
    def plain_tokens(self) -> int:
        """How many of its next tokens need not be looked at one by one, if none is an end token."""
        return 0

    def extend(self, tokens: list[int], times: Sequence[float]) -> None:
        """Take up to `plain_tokens` at once."""
        raise NotImplementedError

    def service(self) -> Service:
        """When it queued and ran. Its first sequence stands for all, since the others follow that one."""
        first = self.sequences[0]
        return Service(first.arrival_time, tuple(first.changes))

    @abstractmethod
    def process_output(
        self, sequence: TokenSequence, chunk: Chunk, outputs: list[SamplerOutput], now: float
    ) -> bool:
        """The output processor, run for each sequence of a step. Returns whether that one has ended."""

    @abstractmethod
    def reply(self) -> Reply: ...


class HintRequest(Request[None]):
    """Computes a prefix, and nothing more."""

    def __init__(self, prefix: list[int]) -> None:
        super().__init__([TokenSequence(prefix, is_hint=True)])

    def process_output(
        self, sequence: TokenSequence, chunk: Chunk, outputs: list[SamplerOutput], now: float
    ) -> bool:
        return chunk.end == len(sequence.tokens)

    def reply(self) -> None:
        return None
