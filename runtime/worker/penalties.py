"""Changes the logits of single tokens before one is picked: bias, penalties, and the ban on ending early.

A batch without these settings costs nothing, and no cost grows with the prompt.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sglang_repro.runtime.kernels.memory import upload
from sglang_repro.runtime.scheduling.schedule_batch import SamplerInput

Changes = dict[int, tuple[ArrayLike, ArrayLike]]
"""By row: distinct tokens, and a number for each or one for all."""

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little").astype(bool)


def apply_penalties(logits: Tensor, inputs: Sequence[SamplerInput]) -> None:
    """In place, and in the order of Transformers and vLLM."""
    biases: Changes = {}
    repeated: dict[int, tuple[bytearray, float]] = {}
    counted: Changes = {}
    banned: Changes = {}
    for row, one in enumerate(inputs):
        if (sampling := one.sampling) is None:
            continue
        if sampling.logit_bias:
            biases[row] = [token for token, _ in sampling.logit_bias], [by for _, by in sampling.logit_bias]
        if one.token_counts and sampling.repetition_penalty != 1:
            repeated[row] = one.token_counts.seen, sampling.repetition_penalty
        if one.token_counts and (sampling.frequency_penalty or sampling.presence_penalty):
            tokens, counts = np.asarray(one.token_counts.outputs), np.asarray(one.token_counts.counts)
            counted[row] = tokens, counts * sampling.frequency_penalty + sampling.presence_penalty
        if one.banned and _leaves_a_choice(one, logits.shape[1]):
            banned[row] = list(one.banned), np.inf
    _change(logits, biases, torch.add)
    for row, (seen, penalty) in repeated.items():
        _scale(logits[row], seen, penalty)
    _change(logits, counted, torch.sub)
    _change(logits, banned, torch.sub)


def _change(logits: Tensor, changes: Changes, change: Callable[[Tensor, Tensor], Tensor]) -> None:
    if not changes:
        return
    places = [np.asarray(tokens, np.int64) + row * logits.shape[1] for row, (tokens, _) in changes.items()]
    numbers = [np.broadcast_to(by, np.shape(tokens)) for tokens, by in changes.values()]
    at, flat = upload(np.concatenate(places), logits.device), logits.view(-1)
    flat[at] = change(flat[at], upload(np.concatenate(numbers).astype(np.float32), logits.device))


def _scale(logits: Tensor, seen: bytearray, penalty: float) -> None:
    """The whole row, by 1 where a token is unseen, which costs the same however many are seen."""
    # A penalty near 0 must not overflow a logit, nor turn one that is masked into NaN.
    by_byte = np.where(_BITS, np.float32(max(penalty, 1e-30)), np.float32(1))
    factors = by_byte.take(np.frombuffer(seen.ljust(len(logits) // 8 + 1, b"\0"), np.uint8), axis=0)
    by = upload(factors.ravel()[: len(logits)], logits.device)
    (torch.minimum if penalty > 1 else torch.maximum)(logits * by, logits / by, out=logits)


def _leaves_a_choice(one: SamplerInput, vocabulary: int) -> bool:
    """The ban gives way to a constraint that allows nothing else."""
    allowed = int.from_bytes(one.allowed, "little") if one.allowed is not None else -1
    return bool(allowed & ((1 << vocabulary) - 1) & ~sum(1 << token for token in set(one.banned)))
