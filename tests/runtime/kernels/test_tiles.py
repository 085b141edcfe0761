"""How a batch is laid out for a GPU."""

import random

import numpy as np

from sglang_repro.inputs.devices import CPU
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels.batch import build_batch
from sglang_repro.runtime.kernels.gpu import tiles
from sglang_repro.runtime.kernels.gpu.plan import TiledPlan
from sglang_repro.runtime.kernels.operands import Heads
from sglang_repro.runtime.scheduling.schedule_batch import NO_STATE, Chunk, StateRun


def after(prefixes, rows=1, share=True):
    own = [
        slot_array([*range(length), *range(10**6 + n * rows, 10**6 + (n + 1) * rows)])
        for n, length in enumerate(prefixes)
    ]
    chunks = [Chunk([0] * rows, len(slots) - rows, slots, len(slots) - rows) for slots in own]
    return build_batch(chunks, share_prefixes=share)


def test_a_long_context_is_split_and_a_shared_prefix_is_one_tile_for_all_its_rows():
    shared, apart = (
        tiles.cut_into_tiles(after([2000] * 8, share=share), Heads(2, 2, 64)).narrow
        for share in (True, False)
    )
    assert [int((one[:, 4] - one[:, 3]).sum()) for one in (shared, apart)] == [2000 + 8, 2001 * 8]
    assert (shared[:, 4] - shared[:, 3]).max() == tiles.SHORTEST_RUN


def test_chunks_that_fill_their_own_tiles_are_not_merged_with_a_prefix():
    parts = [len(tiles.cut_into_tiles(after([600] * 44, rows), Heads(32, 32, 128)).parts) for rows in (90, 8)]
    assert parts[0] == 44 * 90
    assert parts[1] >= 2 * 44 * 8


def test_a_long_shared_prefix_is_split_within_a_graphs_room():
    plan = TiledPlan.of(after([30_000] * 192), Heads(32, 8, 128), CPU)
    assert 2 * 192 < len(plan.parts) <= tiles.most_parts(192)


def test_a_graph_has_room_for_any_tree_on_any_heads():
    rng = random.Random(0)
    for _ in range(30):
        rows, edge = rng.randint(1, 48), rng.choice([0, 20, 700])
        batch = after([2000 + edge * n for n in range(rows)])
        for heads in (Heads(3, 1, 64), Heads(6, 2, 64), Heads(32, 32, 128), Heads(71, 1, 64)):
            plan, graph = TiledPlan.of(batch, heads, CPU), TiledPlan.blank(rows, heads, CPU)
            graph.take_in(plan)
            assert np.array_equal(graph.wide[: len(plan.wide)], plan.wide)


def test_a_recurrent_run_waits_for_the_state_that_it_reads_and_for_the_readers_of_what_it_writes():
    moves = [(NO_STATE, 0), (1, 1), (0, 2), (NO_STATE, 3), (4, 0), (2, 2)]
    chunks = [
        Chunk([0], 0, slot_array([n]), 0, state_runs=[StateRun(1, *move)]) for n, move in enumerate(moves)
    ]
    waves = TiledPlan.of(build_batch(chunks, share_prefixes=False), Heads(1, 1, 16), CPU).state_waves
    assert [wave[:, 0].tolist() for wave in waves] == [[0, 1, 3], [2], [4, 5]]
