"""The search's error near saturation. Threads would take hours, so a loop plays the queue in their place."""

import heapq
from itertools import count
from statistics import median
from types import SimpleNamespace

import pytest

from sglang_repro.harness.config import RunConfig, RunLength, Target
from sglang_repro.harness.load import fixed_rate
from sglang_repro.harness.load.driver import Outcome, Repeat
from sglang_repro.harness.load.rate_search import RateSearch, capacity_of
from sglang_repro.protocol import CallRecord, Generation, Usage


def play(run):
    """A task is the seconds that its one call takes."""
    load, running, due = run._load, [], 0.0
    free_at, tasks = [0.0] * load.backend.slots, load.workload.tasks
    for number in count():
        while running and running[0][0] <= due:
            run._count(*heapq.heappop(running)[1:])
        if run._is_over(number, due) if run.rate else number == fixed_rate.IDLE_PROGRAMS:
            break
        start, seconds = max(due, free_at[0]), tasks[number % len(tasks)]
        heapq.heapreplace(free_at, end := start + seconds)
        reply = Generation("a", "length", Usage(9, 0, 10), first_token_at=start + seconds / 10)
        outcome = Outcome(None, {}, [CallRecord(reply, due, end)], due, end, None)
        heapq.heappush(running, (end, number, outcome))
        due = due + next(run._gaps) if run.rate else end
    for _, number, outcome in running:
        run._count(number, outcome)
    return Repeat([outcome for _, outcome in sorted(run._outcomes.items())], 0, False, {})


def load_on(slots, tasks, config, repeat):
    info = SimpleNamespace(details={})
    queue = SimpleNamespace(slots=slots, clock=None, is_own_engine=True, info=lambda: info)
    return fixed_rate.FixedRateLoad(config, SimpleNamespace(tasks=tasks), queue, repeat, None)


def search(slots, tasks, **settings):
    """The capacity, and the programs played."""
    config, searching = RunConfig(**settings), RateSearch()
    repeats = [searching.run(load_on(slots, tasks, config, repeat), "queue")[1] for repeat in range(3)]
    return median(map(capacity_of, repeats)), sum(step["programs"] for steps in repeats for step in steps)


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
    monkeypatch.setattr(fixed_rate._Run, "play", play)
    longer, _ = search(slots, tasks, target=target, seed=99, steady=RunLength(1000, 100))
    found = [search(slots, tasks, target=target, seed=seed)[0] for seed in range(0, 50, 10)]
    assert found == pytest.approx([longer] * 5, rel=0.05)


def test_under_a_loose_target_the_saturated_throughput_spares_most_long_runs(monkeypatch):
    monkeypatch.setattr(fixed_rate._Run, "play", play)
    capacity, programs = search(1, [1 / 3], target=Target(ttft=600), seed=0)
    assert (capacity, programs < 6000) == (pytest.approx(3, rel=0.05), True)


@pytest.mark.parametrize(("rate", "verdict"), [(2.75, "ok"), (3.1, "backlog")])
def test_a_queue_that_strays_near_saturation_is_no_backlog(monkeypatch, rate, verdict):
    monkeypatch.setattr(fixed_rate._Run, "play", play)
    load = load_on(1, [1 / 3], RunConfig(target=Target(ttft=600), seed=0), 0)
    assert {load.run(rate, is_long=True)[1]["verdict"] for _ in range(6)} == {verdict}


def test_a_log_with_a_heavy_stretch_is_no_backlog(monkeypatch):
    monkeypatch.setattr(fixed_rate._Run, "play", play)
    load = load_on(1000, [1] * 250 + [10] * 500 + [1] * 250, RunConfig(target=Target(ttft=600), seed=0), 0)
    assert {load.run(3, is_long=True)[1]["verdict"] for _ in range(6)} == {"ok"}
