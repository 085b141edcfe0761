"""Stands in for a model: it takes the time that the model would, and makes its tokens up."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from sglang_repro.protocol import TokenLogprob
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, Move, Pending, SamplerInput, SamplerOutput
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.simulation.clock import VirtualClock
from sglang_repro.runtime.simulation.deployment import Deployment
from sglang_repro.runtime.simulation.replicas import Charged

# Sampling this cold nearly always picks what greedy decoding would.
NEARLY_GREEDY = 0.01
MASK, ODD = 2**64 - 1, 0x9E3779B97F4A7C15


class TimedRunner:
    """Every token is 0, for a caller that asks only when."""

    def __init__(self, deployment: Deployment, clock: VirtualClock, charged: Charged | None = None) -> None:
        self._cost, self._clock, self._charged = deployment.cost, clock, charged
        self.counts: dict[str, int] = {}

    def seconds(self, chunks: Sequence[Chunk]) -> float:
        return self._cost.seconds(self._charged(chunks) if self._charged else chunks)

    def launch(self, chunks: Sequence[Chunk]) -> Pending:
        """Nothing hides a transfer. A copy within the GPU is too quick to count."""
        moved = sum(len(move.source) for move in chunks[0].moves if move.kind in ("to_host", "from_host"))
        self._clock.work_for(self.seconds(chunks) + (self._cost.transfer_seconds(moved) if moved else 0))
        outputs = self._outputs(chunks)
        return lambda: outputs

    def go_on(self, sequence: TokenSequence, count: int) -> list[int]:
        """What it samples in that many steps, whose slots it has."""
        return [0] * count

    def _outputs(self, chunks: Sequence[Chunk]) -> list[list[SamplerOutput]]:
        return [[SamplerOutput(0)] * len(chunk.sampler_inputs) for chunk in chunks]


class SimulatedRunner(TimedRunner):
    """A slot holds a hash of its whole prefix, and a token comes from that. So equal prompts get equal
    outputs, and a fault of the cache changes them.
    """

    def __init__(
        self,
        deployment: Deployment,
        clock: VirtualClock,
        words: Sequence[int],
        charged: Charged | None = None,
    ) -> None:
        """`words` are tokens that come back the same when their text is tokenised again."""
        super().__init__(deployment, clock, charged)
        self._words = words
        self._factors: Any = np.zeros(0, np.uint64)
        self._hashes = np.zeros(deployment.kv_tokens * deployment.placement.layout.token_slots, np.uint64)
        self._host_hashes = np.zeros(deployment.options.host_kv_tokens, np.uint64)

    def go_on(self, sequence: TokenSequence, count: int) -> list[int]:
        start, words, hashes = len(sequence.slots) - count, self._words, self._hashes.data
        seed = sequence.sampler_state.seed * (sequence.sampling.temperature > NEARLY_GREEDY)
        prefix, token, tokens = hashes[sequence.slots[start - 1]], sequence.tokens[-1], []
        for slot, factor in zip(sequence.slots[start:], self._at(start, start + count).tolist(), strict=True):
            hashes[slot] = prefix = (prefix + (token + 1) * factor) & MASK
            tokens.append(token := words[hash((prefix, seed)) % len(words)])
        return tokens

    def _outputs(self, chunks: Sequence[Chunk]) -> list[list[SamplerOutput]]:
        for move in chunks[0].moves:
            self._move(move)
        hashes, factors = self._hashes.data, self._at(0, max(len(chunk.slots) for chunk in chunks)).data
        outputs = []
        for chunk in chunks:  # In the order planned, which has a prefix before those that share it.
            start, slots, tokens = chunk.start, chunk.slots, chunk.tokens
            prefix = hashes[slots[start - 1]] if start else 0
            if len(tokens) == 1:
                hashes[slots[start]] = (prefix + (tokens[0] + 1) * factors[start]) & MASK
            else:
                terms = (np.frombuffer(array("q", tokens), np.uint64) + 1) * self._at(start, chunk.end)
                self._hashes[np.asarray(slots[start:])] = np.cumsum(terms) + np.uint64(prefix)
            outputs.append([self._output(hashes[slots[one.position]], one) for one in chunk.sampler_inputs])
        return outputs

    def _at(self, start: int, end: int) -> Any:
        """A prefix's hash is the sum of each token, plus 1, times its position's factor, modulo 2^64."""
        if end > len(self._factors):
            mixed = np.arange(1, 2 * end, dtype=np.uint64) * ODD
            self._factors = mixed ^ mixed >> 29
        return self._factors[start:end]

    def _move(self, move: Move) -> None:
        if move.kind in ("to_host", "from_host", "within_pool"):
            source = self._host_hashes if move.kind == "from_host" else self._hashes
            target = self._host_hashes if move.kind == "to_host" else self._hashes
            target[move.target] = source[move.source]

    def _output(self, prefix: int, one: SamplerInput) -> SamplerOutput:
        picked = None
        if one.sampling:
            luck = hash((prefix, one.seed * (one.sampling.temperature > NEARLY_GREEDY)))
            allowed = self._words if one.allowed is None else _set_bits(one.allowed)
            picked = int(allowed[luck % len(allowed)])
        if one.alternatives is None and not one.targets:
            return SamplerOutput(picked)
        tokens = [*one.targets, *([picked] if picked is not None and one.alternatives is not None else [])]
        return SamplerOutput(
            picked, tuple(TokenLogprob(token, hash((prefix, token)) % 1000 / -100) for token in tokens)
        )


def _set_bits(mask: bytes) -> Any:
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))
