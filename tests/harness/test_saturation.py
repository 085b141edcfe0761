"""The search's error near saturation. Threads would take hours, so a loop plays the queue in their place."""

import heapq
from itertools import count
from statistics import median
from types import SimpleNamespace

import pytest

from sglang_repro.harness.config import RunConfig, SteadyConfig
from sglang_repro.harness.load import fixed_rate as steady
from sglang_repro.harness.load.arrivals import gaps_at_exactly
from sglang_repro.harness.load.driver import Outcome, Repeat
from sglang_repro.harness.load.latency_target import Target
from sglang_repro.harness.load.rate_search import capacity_of, search
from sglang_repro.protocol import CallRecord, Generation, Usage


def play(offer, _):
    """A task is the seconds that its one call takes."""
    load, running, due = offer._load, [], 0.0
    free_at, tasks = [0.0] * load.backend.slots, load.workload.tasks
    gaps = gaps_at_exactly(offer.rate, offer._least, load.seed, 1)
    for number in count():
        while running and running[0][0] <= due:
            offer._count(*heapq.heappop(running)[1:])
        if offer._is_over(number, due) if offer.rate else number == steady.IDLE_PROGRAMS:
            break
        start, seconds = max(due, free_at[0]), tasks[number % len(tasks)]
        heapq.heapreplace(free_at, end := start + seconds)
        reply = Generation("a", "length", Usage(9, 0, 10), first_token_at=start + seconds / 10)
        outcome = Outcome(None, {}, [CallRecord(reply, due, end)], due, end, None)
        heapq.heappush(running, (end, number, outcome))
        due = due + next(gaps) if offer.rate else end
    for _, number, outcome in running:
        offer._count(number, outcome)
    return Repeat([outcome for _, outcome in sorted(offer._outcomes.items())], 0, False, {})


def capacity(slots, tasks, **settings):
    config, repeats = RunConfig(system={"_target_": "queue"}, **settings), []
    queue = SimpleNamespace(slots=slots, clock=None, info=lambda: SimpleNamespace(details={}))
    for number in range(3):
        load = steady.SteadyLoad(config, SimpleNamespace(tasks=tasks), queue, number, None)
        repeats.append(search(load, "queue", repeats)[1])
    return median(map(capacity_of, repeats))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slots", "tasks", "target"),
    [
        (1, [1 / 3], Target(ttft=2)),
        (1, [1 / 3], Target(ttft=10)),
        (8, [1, 1, 2, 8, 1, 3, 0.5, 4], Target(seconds=14)),
    ],
)
def test_the_default_search_is_within_5_percent_of_one_ten_times_as_long(monkeypatch, slots, tasks, target):
    monkeypatch.setattr(steady._Offer, "run", play)
    longer = capacity(slots, tasks, target=target, seed=99, steady=SteadyConfig(100, 1000))
    found = [capacity(slots, tasks, target=target, seed=seed) for seed in range(0, 50, 10)]
    assert found == pytest.approx([longer] * 5, rel=0.05)
