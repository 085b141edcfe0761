"""Simulates a measured server of data/gpu/serving.csv, and keeps its steps to be timed again."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sglang_repro.inputs.layer_cache import PoolLayout
from sglang_repro.runtime.scheduling.schedule_batch import Chunk
from sglang_repro.runtime.simulation.clock import VirtualClock
from sglang_repro.runtime.simulation.core import SimulatedCore
from sglang_repro.runtime.simulation.cost import GpuCost, Overheads
from sglang_repro.runtime.simulation.deployment import Deployment
from sglang_repro.runtime.simulation.runner import TimedRunner
from sglang_repro.runtime.simulation.timed_request import TimedRequest

ROUNDS = 10
"""Requests for each place of the concurrency, as the sources sent them."""


@dataclass(frozen=True)
class ClosedLoop:
    times: Any
    """The means of the time to the first token and of that for a later one."""
    overheads: Overheads
    layers: int
    prompt_tokens: int
    steps: tuple[Any, Any, Any]
    """Their kernels' seconds, their sequences, and whether they ran outside a graph."""
    weights: Any
    """How much of each step is in each of the two means."""

    def under(self, overheads: Overheads) -> Any:
        """The two means under other overheads, if the scheduler took the same steps."""
        new, old = (
            self.weights @ one.step_seconds(*self.steps, self.layers)
            + [one.request_seconds(self.prompt_tokens), 0]
            for one in (overheads, self.overheads)
        )
        return self.times + new - old


class _NotingRunner(TimedRunner):
    def __init__(self, deployment: Deployment, clock: VirtualClock) -> None:
        super().__init__(deployment, clock)
        assert isinstance(deployment.cost, GpuCost)
        self._gpu, self.layers, self.noted = deployment.cost, deployment.demand.config.layers, list[Any]()

    def seconds(self, chunks: Sequence[Chunk]) -> float:
        self.noted.append(
            step := (self._gpu.kernels_seconds(chunks), len(chunks), self._gpu.is_eager(chunks))
        )
        return float(self._gpu.overheads.step_seconds(*step, self.layers))


def closed_loop(
    deployment: Deployment, concurrency: int, prompt: int, output: int, spread: float
) -> ClosedLoop:
    """Lengths are uniform within `spread` of their means, and no two prompts share a token."""
    if concurrency * (prompt + output) * (1 + spread) < deployment.kv_tokens:  # Then no window need be freed.
        deployment = replace(deployment, placement=replace(deployment.placement, layout=PoolLayout()))
    runner, rng = _NotingRunner(deployment, clock := VirtualClock()), random.Random(0)
    core, requests, stretches = SimulatedCore(deployment, runner, clock), list[TimedRequest](), []
    free, passes = concurrency, 0
    while free or not core.is_idle:
        for _ in range(min(free, ROUNDS * concurrency - len(requests))):
            length, outputs = (round(mean * rng.uniform(1 - spread, 1 + spread)) for mean in (prompt, output))
            requests.append(TimedRequest([len(requests) + 1] * length, outputs, clock.now()))
            core.add_request(requests[-1])
        free = len(core.step())
        if noted := runner.noted:  # One step, or the two ends of a run.
            before, passes = passes, core.forward_passes
            stretches.append((clock.now(), passes - before, (noted[0][0] + noted[-1][0]) / 2, *noted[0][1:]))
            noted.clear()
    ends, counts, kernels_s, sequences, is_eager = np.array(stretches, float).T
    sent, first, last = np.array([(one.sent_at, *one.token_times) for one in requests]).T
    later = np.array([one.sequence.sampling.max_new_tokens - 1 for one in requests])
    queued = sent + [deployment.overheads.request_seconds(one.sequence.prompt_length) for one in requests]
    weights = np.array([_shares(ends, queued, first, 1), _shares(ends, first, last, 1 / later)])
    weights *= counts / len(requests)
    times = np.array([np.mean(first - sent), np.mean((last - first) / later)])
    return ClosedLoop(
        times, deployment.overheads, runner.layers, prompt, (kernels_s, sequences, is_eager), weights
    )


def _shares(ends: Any, begins: Any, stops: Any, each: Any) -> Any:
    """For each of `ends`, the sum of `each` over the intervals that it lies in."""
    changes = np.zeros(len(ends) + 1)
    np.add.at(changes, np.searchsorted(ends, begins, "right"), each)
    np.add.at(changes, np.searchsorted(ends, stops, "right"), -each)
    return np.cumsum(changes)[:-1]
