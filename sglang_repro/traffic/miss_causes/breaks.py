"""Finds single requests in which a conversation that had only grown rewrote its history."""

from collections.abc import Iterator, Sequence

from sglang_repro.traffic.engines.rules import Call
from sglang_repro.traffic.layout.prefix_tree import PrefixTree

LEAST_BREAK = 1024


def broken_tokens(tree: PrefixTree, calls: Sequence[Call]) -> Iterator[int]:
    """The tokens that each call lost in that way. A prompt that shrank was summarised, and does not count."""
    latest: dict[object, tuple[int, bool]] = {}
    for call in calls:
        thread = call.request.conversation or call.number, call.request.agent, call.request.cache
        before, was_growing = latest.get(thread, (0, False))
        length, lost = tree.lengths[call.number], before - tree.hits[call.number]
        yield lost if was_growing and length >= before and lost >= LEAST_BREAK else 0
        latest[thread] = length - (call.unhashed or 0), lost < min(before / 2, LEAST_BREAK)
