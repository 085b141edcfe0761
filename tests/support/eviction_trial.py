"""Hit rates on a trace of block hashes, one request at a time: `python -m tests.support.eviction_trial FILE`.

A block is one slot of the real tree, as in studies of caches. There is no clock, batch or output.
"""

import sys
from pathlib import Path

from sglang_repro.traffic.read.trace import Trace
from tests.support.simulation import one_at_a_time

POOLS = (1000, 2000, 4000, 8000, 16000, 64000)

if __name__ == "__main__":
    blocks = [list(request.blocks.ids) for request in Trace(Path(sys.argv[1]))]
    print("Blocks", *POOLS, sep="\t")
    for eviction in ("lru", "adaptive", "belady"):
        hits = (sum(one_at_a_time(blocks, pool, eviction)) for pool in POOLS)
        print(eviction, *(f"{count / sum(map(len, blocks)):.2%}" for count in hits), sep="\t", flush=True)
