"""Attention on a random tree of long contexts, against the same rows one at a time."""

import random
from contextlib import contextmanager

import torch

from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels.batch import build_batch
from sglang_repro.runtime.kernels.operands import Heads, PagedCache, Scoring
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.scheduling.schedule_batch import Chunk
from sglang_repro.runtime.worker.threads import use_threads

HEADS = [Heads(3, 1, 64), Heads(2, 2, 6), Heads(10, 1, 16), Heads(2, 1, 82), Heads(4, 2, 7)]


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    use_threads(count)
    try:
        yield
    finally:
        use_threads(before)


def check_same_bits(ops, seed):
    rng, heads = random.Random(seed), HEADS[seed % len(HEADS)]
    torch.manual_seed(seed)
    contexts, used = [[]], 0
    for length in [rng.choice([700, 1100]), *rng.choices([1, 20, 75, 300], k=rng.choice([2, 9]))]:
        parent = rng.choice(contexts[1:] or contexts)
        shared = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        contexts.append([*shared, *range(used, used := used + length)])
    counts = [min(len(slots), rng.choice([1, 1, 2, 5, 23])) for slots in contexts[1:]]
    pool = torch.randn(2, heads.kv, used, heads.size).to(ops.dtype)
    # The larger spread makes the peak rise often, and some weights vanish.
    queries = [torch.randn(count, heads.query, heads.size) * rng.choice([1, 20]) for count in counts]
    window = rng.choice([33, 600, 9999, 9999])
    scoring = Scoring(0.3, 30.0, torch.randn(heads.query)) if seed % 3 == 1 else Scoring()

    def attend(ops, contexts, queries, share_prefixes=False):
        chunks = [
            Chunk([0] * len(q), len(slots) - len(q), slot_array(slots), len(slots))
            for slots, q in zip(contexts, queries, strict=True)
        ]
        batch = build_batch(chunks, share_prefixes=share_prefixes)
        q = torch.cat([q for _, q in sorted(zip(batch.first_rows, queries, strict=True))])
        unwritten = torch.zeros(2, len(q), heads.kv, heads.size)
        y = ops.attention(q, *unwritten, PagedCache(pool.to(ops.dtype), ops.plan(batch), window), scoring)
        return torch.cat([y[row:][: len(q)] for row, q in zip(batch.first_rows, queries, strict=True)])

    with on_threads(1):
        alone = torch.cat(
            [
                attend(ops, [slots[: len(slots) - len(q) + row + 1]], [q[row, None]])
                for slots, q in zip(contexts[1:], queries, strict=True)
                for row in range(len(q))
            ]
        )
    error = (alone - attend(Kernels(), contexts[1:], queries)).abs().max()
    assert error < (1e-4 if ops.dtype == torch.float32 else 0.3)
    for threads, share_prefixes in [(1, False), (1, True), (2, True), (5, False), (5, True)]:
        with on_threads(threads):
            assert torch.equal(attend(ops, contexts[1:], queries, share_prefixes), alone)
