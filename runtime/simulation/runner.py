"""Stands in for a model. A token is made up from the whole prefix, so equal prompts get equal outputs."""

from collections.abc import Sequence

import numpy as np

from sglang_repro.protocol import TokenLogprob
from sglang_repro.runtime.lockstep import LockstepClock
from sglang_repro.runtime.scheduling.step import Chunk, Draw, Reading, Readout
from sglang_repro.runtime.simulation.cost import Cost

# Sampling this cold nearly always picks what greedy decoding would.
NEARLY_GREEDY = 0.01


class VirtualClock(LockstepClock):
    """Only forward passes take time."""

    time = 0.0

    def now(self) -> float:
        return self.time

    def sleep(self, seconds: float) -> None:
        raise ValueError(
            "system=simulated cannot wait for a time; leave out workload.timed and mode=arrivals"
        )


class SimulatedRunner:
    def __init__(self, cost: Cost, clock: VirtualClock, kv_tokens: int, words: Sequence[int]) -> None:
        """`words` are tokens that come back the same when their text is tokenised again."""
        self._cost, self._clock, self._words = cost, clock, words
        self._prefix_hashes = [0] * kv_tokens

    def run(self, chunks: Sequence[Chunk]) -> list[list[Reading]]:
        self._clock.time += self._cost.seconds(chunks)
        hashes = self._prefix_hashes
        for chunk in chunks:  # In the order planned, which has a prefix before those that share it.
            prefix = hashes[chunk.slots[chunk.start - 1]] if chunk.start else 0
            for slot, token in zip(chunk.slots[chunk.start :], chunk.tokens, strict=True):
                prefix = hashes[slot] = hash((prefix, token))
        return [
            [self._read(hashes[chunk.slots[one.position]], one) for one in chunk.readouts] for chunk in chunks
        ]

    def _read(self, prefix: int, readout: Readout) -> Reading:
        drawn = None if readout.draw is None else self._draw(prefix, readout.draw)
        tokens = [
            *readout.targets,
            *([drawn] if drawn is not None and readout.alternatives is not None else []),
        ]
        return Reading(
            drawn, tuple(TokenLogprob(token, hash((prefix, token)) % 1000 / -100) for token in tokens)
        )

    def _draw(self, prefix: int, draw: Draw) -> int:
        luck = hash((prefix, draw.seed * (draw.temperature > NEARLY_GREEDY)))
        if draw.allowed is None:
            return self._words[luck % len(self._words)]
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(draw.allowed, np.uint8), bitorder="little"))
        return int(allowed[luck % len(allowed)])
