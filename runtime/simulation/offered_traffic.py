"""A log's conversations as a load that never ends, and the share of it that comes to one replica."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

FEWEST_IN_A_SHARE = 8
# Each block of this many random arrivals has exactly the rate, so that no run is judged at a luckier one.
BLOCK = 100


@dataclass
class Call:
    prompt: Callable[[], list[int]]
    prompt_tokens: int
    output_tokens: int
    think_s: float = 0
    gap_s: float = 0
    """It waits for both: since the call before it ended, and since that was sent."""
    followers: list["Call"] = field(default_factory=list)


class Conversation(NamedTuple):
    start_s: float
    first: Call
    group: int
    """Those of one group go to one replica."""


@dataclass(frozen=True)
class Traffic:
    conversations: Sequence[Conversation]
    calls: Sequence[Call]
    span_s: float | None
    """None if the log's times are not known. Conversations then arrive at random."""
    rate: float

    @property
    def replicas_for_no_load(self) -> int:
        """So many that each gets about one conversation a day."""
        return math.ceil(self.rate * 86_400)

    def arrivals(self, replicas: int) -> Iterator[tuple[float, Call, int]]:
        """Each one's time, first call and lap of the log. One replica plays all replicas' shares in turn."""
        conversations, gap_s = self.conversations, replicas / self.rate
        size = len(conversations)
        if self.span_s:
            shares = max(1, min(replicas, len({one.group for one in conversations}) // FEWEST_IN_A_SHARE))
            share = self._dealt(shares)
            conversations = sorted(conversations, key=lambda one: share[one.group])
            in_lap = [(share[one.group] + one.start_s / self.span_s) / shares for one in conversations]
            places = ((lap + at) * size for lap in count() for at in in_lap)
        else:
            draw = random.Random(0).random
            places = (
                (block + at) * BLOCK for block in count() for at in sorted(draw() for _ in range(BLOCK))
            )
        for number, place in enumerate(places):
            yield place * gap_s, conversations[number % size].first, number // size

    def _dealt(self, shares: int) -> dict[int, int]:
        """Each group's share. As a router would, it spares a replica that has just had a long prompt."""
        tokens, share = [0] * shares, dict[int, int]()
        for one in self.conversations:
            tokens[share.setdefault(one.group, tokens.index(min(tokens)))] += one.first.prompt_tokens
        return share
