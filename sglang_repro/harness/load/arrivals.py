"""When programs are due. Gaps follow a gamma distribution, whose shape is the burstiness: 1 is Poisson."""

import random
from collections.abc import Iterator
from itertools import accumulate


def arrival_offsets(count: int, rate: float, seed: int, burstiness: float = 1) -> list[float]:
    """Seconds from the start. They are the same in every repeat, and for every system."""
    rng = random.Random(seed)
    gaps = (rng.gammavariate(burstiness, 1 / (rate * burstiness)) for _ in range(count - 1))
    return list(accumulate(gaps, initial=0.0))


def gaps_at_exactly(rate: float, block: int, seed: int, burstiness: float) -> Iterator[float]:
    """Each block of gaps is scaled to the rate, so that a short run is not judged at a luckier one."""
    rng = random.Random(seed)
    while True:
        gaps = [rng.gammavariate(burstiness, 1) for _ in range(block)]
        scale = block / rate / sum(gaps)
        yield from (gap * scale for gap in gaps)
