"""SGLang's radix cache, and ours, as of December 2026: `--page-size` in https://github.com/sgl-project/sglang

It reuses any prefix, since a page is one token, and keeps a window's old keys for as long as there is room.
The checkpoints of a recurrent state are those of our `EndsAndBranches`.
"""

from collections.abc import Sequence

from sglang_repro.inputs.layer_cache import LayerCache
from sglang_repro.traffic.engines.rules import Rules

TAIL_SHARE, SHORTEST_TAIL, LONGEST_TAIL = 1 / 64, 16, 64


def rules(caches: Sequence[LayerCache]) -> Rules:
    return Rules("sglang", checkpoints=_ends_and_branches if any(one.state_bytes for one in caches) else None)


def _ends_and_branches(length: int, match: int) -> tuple[int, int, int]:
    return match, length - min(max(int(length * TAIL_SHARE), SHORTEST_TAIL), LONGEST_TAIL), length
