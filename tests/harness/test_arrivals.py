import statistics
import threading
from itertools import pairwise

import pytest

import sglang_repro as sgl
from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.data.workload import Task
from sglang_repro.harness.load.arrivals import arrival_offsets
from sglang_repro.harness.load.driver import run_repeat
from sglang_repro.harness.systems.running import with_defaults
from sglang_repro.protocol import Clock
from tests.support.backends import ScriptedBackend, generation


def test_gaps_are_exponential_and_seeded():
    gaps = [later - earlier for earlier, later in pairwise(arrival_offsets(20_000, 4.0, seed=1))]
    assert (statistics.fmean(gaps), statistics.stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.03)
    assert arrival_offsets(9, 4.0, 1) == arrival_offsets(9, 4.0, 1) != arrival_offsets(9, 4.0, 2)


def test_latency_counts_from_when_a_program_was_due():
    class VirtualClock(Clock):
        time = 100.0

        def now(self):
            return self.time

        def sleep(self, seconds):
            self.time += seconds

    backend = ScriptedBackend(lambda _: backend.clock.sleep(10) or generation(""))
    backend.clock = VirtualClock()
    tasks = [Task(str(n), sgl.function(lambda s: s.__iadd__(sgl.gen())), {}) for n in range(3)]
    repeat = run_repeat(tasks, with_defaults(backend), 1, "test", offsets=[0, 1, 50])
    assert [outcome.finished_at - outcome.started_at for outcome in repeat.outcomes] == [10, 19, 10]


def test_the_loop_is_open():
    """Nobody finishes until all have arrived."""
    everyone = threading.Barrier(100, timeout=60)
    tasks = [Task(str(n), sgl.function(lambda s: everyone.wait()), {}) for n in range(100)]
    in_flight = RunConfig(mode="arrivals", concurrency=4).programs_in_flight
    repeat = run_repeat(
        tasks, with_defaults(ScriptedBackend()), in_flight, "test", offsets=arrival_offsets(100, 1000, 0)
    )
    assert not any(outcome.error for outcome in repeat.outcomes)
