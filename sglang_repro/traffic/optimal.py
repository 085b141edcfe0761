"""The highest hit rate that any prefix cache could reach on a set of calls.

Memory is unlimited and the order is the best one. An output is reusable but for its last token, which no
model computes, and a position whose logits are needed must be computed.
"""

from collections.abc import Iterable
from typing import NamedTuple

from sortedcontainers import SortedList

from sglang_repro.protocol import Generation, Scores, common_prefix_length


class Use(NamedTuple):
    """One token sequence that a call needs."""

    prompt_tokens: int
    reusable: int
    """The first position whose logits are needed."""
    computed: tuple[int, ...]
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
    cached = 0
    seen: SortedList[tuple[int, ...]] = SortedList()
    for use in sorted(uses, key=lambda use: use.reusable):
        wanted = use.computed[: use.reusable]
        place = seen.bisect_left(wanted)
        neighbours = seen[max(place - 1, 0) : place + 1]  # In sorted order, one has the longest match.
        cached += max((common_prefix_length(wanted, other) for other in neighbours), default=0)
        seen.add(use.computed)
    return cached


def _generation_uses(reply: Generation) -> list[Use] | None:
    if reply.prompt_ids is None or reply.output_ids is None:
        return None
    length = len(reply.prompt_ids)
    needed = len(reply.prompt_logprobs) or (bool(reply.output_ids) and not reply.starts_forced)
    return [Use(length, length - needed, reply.prompt_ids + reply.output_ids[:-1])]


def _score_uses(reply: Scores) -> list[Use] | None:
    """The end of the context is computed once, for the first token of every option."""
    if reply.context_ids is None:
        return None
    uses = []
    for option in reply.options:
        context = reply.context_ids[: option.context_tokens]
        tokens = context + tuple(entry.token for entry in option.logprobs if entry.token is not None)
        uses.append(Use(len(tokens), len(context), tokens[:-1]))
    uses.sort(key=lambda use: -use.reusable)
    uses[0] = uses[0]._replace(reusable=uses[-1].reusable - 1)
    return uses
