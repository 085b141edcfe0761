"""The highest hit rate that any prefix cache could reach on a set of calls.

Memory is unlimited and the order is the best one. An output is reusable but for its last token, which no
model computes, and a position whose logits are needed must be computed.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sglang_repro.protocol import Generation, Scores
from sglang_repro.traffic.layout.prefix_tree import PrefixTree, Tokens


class Use(NamedTuple):
    """One token sequence that a call needs."""

    prompt_tokens: int
    reusable: int
    """The first position whose logits are needed."""
    computed: Sequence[int]
    """The tokens whose KV exists afterwards."""


def optimal_hit_rate(replies: Iterable[Generation | Scores]) -> float | None:
    """None if there is no call, or if the system did not report its tokens."""
    uses: list[Use] = []
    for reply in replies:
        if (found := uses_of(reply)) is None:
            return None
        uses += found
    prompt_tokens = sum(use.prompt_tokens for use in uses)
    return optimal_cached_tokens(uses) / prompt_tokens if prompt_tokens else None


def uses_of(reply: Generation | Scores) -> list[Use] | None:
    return _generation_uses(reply) if isinstance(reply, Generation) else _score_uses(reply)


def optimal_cached_tokens(uses: Iterable[Use]) -> int:
    # Whoever has to compute a position anyway should go before those who could reuse it.
    cached, seen = 0, PrefixTree(copies=False)
    for use in sorted(uses, key=lambda use: use.reusable):
        runs = seen.add(as_tokens(use.computed))
        cached += min(runs[-1][0] if runs else 0, use.reusable)
    return cached


def as_tokens(ids: Sequence[int]) -> Tokens:
    """An `array.array`, in which the harness keeps long prompts, is not copied."""
    return np.asarray(ids) if isinstance(ids, array) else np.array(ids, np.int64)


def _joined(first: Sequence[int], rest: Sequence[int]) -> Sequence[int]:
    if isinstance(first, array) and all(0 <= token < 256**first.itemsize // 2 for token in rest):
        return first + array(first.typecode, rest) if rest else first
    return (*first, *rest)


def _generation_uses(reply: Generation) -> list[Use] | None:
    if reply.prompt_ids is None or reply.output_ids is None:
        return None
    length = len(reply.prompt_ids)
    needed = len(reply.prompt_logprobs) or (bool(reply.output_ids) and not reply.starts_forced)
    return [Use(length, length - needed, _joined(reply.prompt_ids, reply.output_ids[:-1]))]


def _score_uses(reply: Scores) -> list[Use] | None:
    """The end of the context is computed once, for the first token of every option."""
    if reply.context_ids is None:
        return None
    uses = []
    for option in reply.options:
        context = reply.context_ids[: option.context_tokens]
        tokens = _joined(context, [entry.token for entry in option.logprobs if entry.token is not None])
        uses.append(Use(len(tokens), len(context), tokens[:-1]))
    uses.sort(key=lambda use: -use.reusable)
    uses[0] = uses[0]._replace(reusable=uses[-1].reusable - 1)
    return uses
