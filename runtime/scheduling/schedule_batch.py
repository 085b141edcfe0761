"""One forward pass as plain data: what the scheduler hands to a model runner, and what comes back."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from sglang_repro.protocol import SamplingParams, TokenLogprob
from sglang_repro.runtime.scheduling.token_counts import TokenCounts

MoveKind = Literal["to_host", "from_host", "within_pool", "place_windows", "save_state", "load_state"]
NO_STATE = -1


@dataclass(slots=True)
class SamplerInput:
    """A position whose logits are needed, and what for."""

    position: int
    targets: tuple[int, ...] = ()
    """Tokens whose log-probability, as the next token, is wanted."""
    sampling: SamplingParams | None = None
    """How to pick the next token; None if none is picked."""
    seed: int = 0
    """The sequence's. The sampler hashes it with the position, so no batch can change a draw."""
    allowed: bytes | None = None
    """What a constraint lets it be: a bit for each token, lowest first."""
    alternatives: int | None = None
    """How many likeliest tokens to list with each log-probability; None if the pick needs none."""
    token_counts: TokenCounts | None = None
    """Of every token up to this position, if `sampling` has a penalty."""
    banned: Sequence[int] = ()
    """Tokens that would end the output before `min_new_tokens`."""


@dataclass(slots=True)
class SamplerOutput:
    """`logprobs` has the targets', then the token's if it was asked for."""

    token: int | None = None
    logprobs: tuple[TokenLogprob, ...] = ()
    is_finite: bool = True
    """Whether the row's logits were. If not, the rest means nothing."""


@dataclass(slots=True)
class Move:
    """Copies the KV in some slots to as many others, or a state slot to a checkpoint's slots or back.

    `place_windows` copies nothing: for each group of window layers in turn, it names each source's place.
    """

    kind: MoveKind
    source: array[int]
    target: array[int]
    shift: int = 0
    """Within the pool: the copy stands this many positions later, so its keys are rotated on."""


class StateRun(NamedTuple):
    """A chunk's positions up to `end` take the recurrent state from one state slot to another or the same."""

    end: int
    read: int
    """`NO_STATE` for zeros."""
    write: int


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a batch: some of its prompt (prefill), or its one latest token (decode)."""

    tokens: list[int]
    start: int
    """The position of the first."""
    slots: array[int]
    """The slot of every position up to the chunk's end. The sequence's own array: it holds only until
    `launch` returns, and cannot grow while a view of it lives."""
    write_from: int
    """Earlier positions have their KV in the pool already, and run only for their logits."""
    sampler_inputs: list[SamplerInput] = field(default_factory=list)
    images: Sequence[Any] = ()
    """What the negative tokens stand for. Only the runner looks inside."""
    follows: int | None = None
    """If set, its one token is not known yet: it is the sampler's output of this number in the last step."""
    lora_path: str | None = None
    """The name of its adapter."""
    table_row: int | None = None
    """A small number that is the sequence's alone for as long as it runs."""
    unchanged: int = 0
    """This many of `slots` are as in the last chunk with this `table_row`."""
    moves: Sequence[Move] = ()
    """For the whole batch, so only its first chunk has any. They run in order, before the forward pass."""
    state_runs: Sequence[StateRun] = ()
    """For a recurrent model. A run may read what an earlier one of the batch writes."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


BatchOutput = list[list[SamplerOutput]]
"""For each chunk, an output for each of its sampler inputs."""
Pending = Callable[[], BatchOutput]


class Runner(Protocol):
    """Executes batches, in order: a model runner, or a cost model in its place."""

    @property
    def counts(self) -> Mapping[str, int]:
        """Its own part of the engine's `stats()`."""

    def launch(self, chunks: Sequence[Chunk]) -> Pending:
        """Calling the result waits for the outputs. Until then a GPU works by itself."""
