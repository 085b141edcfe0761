"""What a sequence keeps from step to step in order to give the sampler its inputs."""

import random
from collections.abc import Mapping, Sequence

from sglang_repro.protocol import SamplingParams
from sglang_repro.runtime.scheduling.schedule_batch import SamplerInput
from sglang_repro.runtime.scheduling.token_counts import TokenCounts


class SamplerState:
    def __init__(
        self,
        sampling: SamplingParams,
        prompt_length: int,
        targets: Mapping[int, tuple[int, ...]],
        alternatives: int | None,
    ) -> None:
        self._sampling, self._prompt_length = sampling, prompt_length
        self.targets = dict(targets)
        """By position: the tokens whose log-probability, as the next one, is still wanted."""
        self.alternatives = alternatives
        self.end_tokens: Sequence[int] = ()
        """Banned until the output has `min_new_tokens`."""
        self.seed = random.SystemRandom().getrandbits(64) if sampling.seed is None else sampling.seed
        self._counts = TokenCounts(prompt_length)

    def take_targets(self, start: int, end: int) -> list[SamplerInput]:
        """A target is asked for once, even across a preemption."""
        return [
            SamplerInput(position, self.targets.pop(position), alternatives=self.alternatives)
            for position in (range(start, end) if self.targets else ())
            if position in self.targets
        ]

    def put_back(self, inputs: Sequence[SamplerInput]) -> None:
        """Their outputs were of no use, so they will be asked for again."""
        self.targets |= {one.position: one.targets for one in inputs if one.targets}

    def input_for(
        self, tokens: list[int], position: int, allowed: bytes | None, guessed: Sequence[int] = ()
    ) -> SamplerInput:
        """For picking the token after this position, which may be among guessed ones."""
        sampling = self._sampling
        counts = self._counts_up_to(tokens, position, guessed) if sampling.has_penalties else None
        banned = self.end_tokens if position + 1 - self._prompt_length < sampling.min_new_tokens else ()
        return SamplerInput(position, (), sampling, self.seed, allowed, self.alternatives, counts, banned)

    def forget_from(self, position: int) -> None:
        if self._counts.length > position:
            self._counts = TokenCounts(self._prompt_length)

    def _counts_up_to(self, tokens: list[int], position: int, guessed: Sequence[int]) -> TokenCounts:
        """The last token may be a blank, so it is counted for good only once another follows."""
        self._counts.extend(tokens[self._counts.length : -1])
        return self._counts.plus([tokens[-1], *guessed][: position + 1 - self._counts.length])
