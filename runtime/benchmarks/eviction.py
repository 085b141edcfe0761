"""Hit rates on one of Mooncake's traces: `python -m sglang_repro.runtime.benchmarks.eviction FILE`.

A block is one slot of the real tree, as in studies of caches. There is no clock, batch or output.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.policies.base import EvictionPolicy
from sglang_repro.runtime.scheduling.sequence import TokenSequence

POOLS = (1000, 2000, 4000, 8000, 16000, 64000)


def one_at_a_time(prompts: Sequence[list[int]], kv_tokens: int, eviction: str | EvictionPolicy) -> list[int]:
    """The tokens that each prompt found cached. Belady's rule gets its rehearsal."""
    scheduler = EngineOptions(eviction=eviction).scheduler_factory()(kv_tokens)
    for _ in range(1 + (eviction == "belady")):
        scheduler.flush()
        cached = []
        for sequence in map(TokenSequence, prompts):
            scheduler.add(sequence)
            scheduler.schedule()
            scheduler.remove(sequence)
            cached.append(sequence.cached_tokens)
    return cached


def main(trace: str) -> None:
    blocks = [json.loads(line)["hash_ids"] for line in Path(trace).read_text().splitlines()]
    print("Blocks", *POOLS, sep="\t")
    for eviction in ("lru", "adaptive", "belady"):
        hits = (sum(one_at_a_time(blocks, pool, eviction)) for pool in POOLS)
        print(eviction, *(f"{count / sum(map(len, blocks)):.2%}" for count in hits), sep="\t", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
