"""The classes that a policy inherits from: what it must answer, what it hears, and what it can do."""

from collections.abc import Hashable, Sequence
from typing import Any

from sglang_repro.runtime.cache.node import Node
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.scheduling.sequence import TokenSequence

MAX_TRACKED = 2**16
"""The most programs, tenants or tools that a policy remembers. Clients may never say that one has ended."""


class Policy:
    """Every method runs on the engine's thread, and every `on_` hook is optional."""

    _run_by: Scheduler

    def on_reset(self) -> None:
        """The cache is empty and nothing runs: at the start, after a flush, and after a failure."""

    def on_arrival(self, sequence: TokenSequence) -> None:
        """Called before the sequence is first ranked."""

    def on_admit(self, sequence: TokenSequence) -> None:
        """`sequence.computed` is what it found cached. It comes again after each of its `preemptions`."""

    def on_finish(self, sequence: TokenSequence) -> None:
        """It ended or was cancelled. `sequence.node` ends what it leaves cached, or is None if it waited."""

    def on_program_end(self, program: str) -> None:
        """No more calls will come with this `origin.program`."""

    def now(self) -> float:
        """Seconds on the engine's clock, which is virtual in the simulator."""
        return self._run_by.clock.now()

    def pool_tokens(self) -> int:
        return self._run_by.index.pool.capacity

    def hold(self, name: Hashable, node: Node, seconds: float) -> None:
        """Keep the cached prefix that ends with `node`, in place of what was held under this name.

        Newcomers wait for the room. A hold gives way only to spare a preemption, or if nothing could run.
        """
        self._run_by.timed_pins.add(name, node, self.now() + seconds)

    def release(self, name: Hashable) -> None:
        self._run_by.timed_pins.release(name)


class EvictionPolicy(Policy):
    def priority(self, node: Node) -> Any:
        """The lowest is evicted first. Asked when a node becomes an unused leaf, and after `rerank`."""
        raise NotImplementedError(f"{type(self).__name__} must define priority(node)")

    def on_insert(self, node: Node) -> None:
        """A new node has entered the tree."""

    def on_hit(self, node: Node) -> None:
        """An admitted sequence has found this node cached."""

    def on_evict(self, node: Node) -> None:
        """The node has left the tree."""

    def rerank(self, *nodes: Node) -> None:
        """Have `priority` asked again before the next eviction: for these, or else for all unused leaves."""
        self._run_by.index.rerank(nodes)

    def split(self, keys: list[int]) -> None:
        """End a node where these keys end, if they are cached, so that what follows can be evicted alone."""
        index = self._run_by.index
        index.release(index.acquire(keys, len(keys)))


class SchedulePolicy(Policy):
    def priority(self, sequence: TokenSequence, cached_tokens: int) -> Any:
        """The lowest is admitted first, and the earliest arrival among equals.

        Asked when a sequence starts to wait, when more of it becomes cached, when it reaches the front
        with less cached than before, and after `rerank`.
        """

    def victim(self, running: Sequence[TokenSequence]) -> TokenSequence:
        """Whom to preempt when the pool is full."""
        return max(running, key=lambda sequence: (-sequence.priority, sequence.arrival))

    def rerank(self, *sequences: TokenSequence) -> None:
        """Have `priority` asked again before the next admission: for these, or else for all that wait."""
        self._run_by.waiting.rerank(sequences)
