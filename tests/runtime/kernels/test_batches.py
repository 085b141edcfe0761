"""A batch built from the last one."""

import random

import pytest

from sglang_repro.protocol import SamplingParams
from sglang_repro.runtime.benchmarks import planning
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels import slot_table
from sglang_repro.runtime.kernels.batch import BatchBuilder
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.scheduling.schedule_batch import Chunk
from sglang_repro.runtime.scheduling.sequence import TokenSequence


def slots_seen(batch, row):
    table = batch.slots.tolist()
    own = sorted((begin, end, at) for first, stop, at, begin, end in batch.segments if first <= row < stop)
    return [slot for begin, end, at in own for slot in table[at + begin : at + end]]


def decoding(contexts):
    return [
        Chunk([0], len(slots) - 1, slots, len(slots) - 1, table_row=row, unchanged=len(slots) - 1)
        for row, slots in enumerate(contexts)
    ]


@pytest.mark.parametrize("cache", ["radix", "table", "none"])
def test_every_row_sees_its_own_slots_through_arrivals_rewrites_and_preemptions(cache, monkeypatch):
    monkeypatch.setattr(slot_table, "LEAST_GROWTH", 2)
    rng, prompts = random.Random(0), [[]]
    scheduler = EngineOptions(cache=cache, step_tokens=40).scheduler_factory()(400)
    batches, shared = BatchBuilder(share_prefixes=True), 0
    for _ in range(600):
        if len(scheduler.waiting) < 2:
            prompts.append(
                rng.choice(prompts)[: rng.randint(0, 70)] + rng.choices(range(2), k=rng.randint(1, 40))
            )
            scheduler.add(TokenSequence(prompts[-1], SamplingParams(rng.randint(1, 70))))
        step = scheduler.schedule()
        batch = batches.build(list(step.values()))
        shared += any(one.tolist() not in batch.wholes.tolist() for one in batch.segments)
        for (sequence, chunk), row in zip(step.items(), batch.first_rows, strict=True):
            assert slots_seen(batch, row) == list(chunk.slots)
            if chunk.sampler_inputs:
                sequence.tokens.append(rng.randrange(2))
                if not sequence.outputs_left:
                    scheduler.remove(sequence)
                elif rng.random() < 0.1:
                    keep = rng.randrange(sequence.prompt_length, len(sequence.tokens))
                    scheduler.rewrite(sequence, keep, [1] * (len(sequence.tokens) - keep))
    assert scheduler.counts.preemptions > 0
    assert (shared > 100) == (cache != "none")


def test_a_decoding_step_sends_one_slot_a_request_and_a_newcomer_finds_its_prefix(monkeypatch):
    contexts = [slot_array([*range(2000), 2000 + n]) for n in range(4)]
    batches, sent, upload = BatchBuilder(share_prefixes=True), [], slot_table.upload
    batches.build(decoding(contexts))
    monkeypatch.setattr(slot_table, "upload", lambda *given: sent.append(len(given[0])) or upload(*given))
    for n, slots in enumerate(contexts):
        slots.append(3000 + n)
    batches.build(decoding(contexts))
    assert sent == [4, 4]  # Where, and what.
    batch = batches.build(decoding([*contexts, slot_array([*range(1000), 4000])]))
    assert sent[-1] == 1001
    assert [(end - begin, *keys) for begin, end, _, *keys in batch.segments[:2]] == [
        (5, 0, 1000),
        (4, 1000, 2000),
    ]


def test_the_benchmark_prints_a_line_for_each_shape(capsys):
    planning.main(["--requests", "3", "--contexts", "40", "--steps", "2"])
    assert [word for word in capsys.readouterr().out.split() if word in ("apart", "shared")] == [
        "apart",
        "shared",
    ]
