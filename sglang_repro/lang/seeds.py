"""Gives branches that share a seed samples of their own, and the same ones in every run."""

from __future__ import annotations

import random
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Seeds:
    """The seeds drawn at one point of a program. Branches share it, each until its next seeded call."""

    depth: int = 0
    salt: str = ""
    draws: dict[int, int] = field(default_factory=dict)

    def draw(self, seed: int) -> tuple[int, Seeds]:
        """A call's seed, and the point after that call. The first to ask for a seed here gets it as it is."""
        earlier = self.draws[seed] = self.draws.get(seed, -1) + 1
        salt = f"{self.salt} {self.depth}:{earlier}" if earlier else self.salt
        # 31 bits fit every server's type for a seed.
        return random.Random(f"{seed}{salt}").getrandbits(31) if salt else seed, Seeds(self.depth + 1, salt)
