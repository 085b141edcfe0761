"""The cheapest deployments that keep latency targets under some traffic."""

import math
from array import array
from collections.abc import Callable, Sequence
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple

from sglang_repro.runtime.scheduling.schedule_batch import Chunk, SamplerInput
from sglang_repro.runtime.simulation.deployment import Deployment
from sglang_repro.runtime.simulation.offered_traffic import Traffic
from sglang_repro.runtime.simulation.replica_load import Outcome, Targets, play

# The number of replicas is found to within this share.
PRECISION = 0.05
# Typically, the replicas that are needed go with this power of how much of the targets a run used.
ELASTICITY = 0.75


class Candidate(NamedTuple):
    deployment: Deployment
    price: float
    """The price of one replica."""
    settings: dict[str, Any]


class Option(NamedTuple):
    candidate: Candidate
    replicas: int
    outcome: Outcome

    @property
    def cost(self) -> float:
        return self.replicas * self.candidate.price


def cheapest(
    candidates: Sequence[Candidate], traffic: Traffic, targets: Targets, top: int, advance: Callable[[], None]
) -> tuple[list[Option], list[Option]]:
    """The best, and those that failed.

    The likeliest go first. Then most others need one run: with the most replicas that could still win.
    """
    guesses = [(one, _guess(one.deployment, traffic, targets)) for one in candidates]
    best, failed = list[Option](), list[Option]()
    for candidate, guess in sorted(guesses, key=lambda pair: pair[0].price * pair[1]):
        most = traffic.replicas_for_no_load
        if len(best) == top:
            most = math.ceil(best[-1].cost / candidate.price - 1e-9) - 1
        if most:
            option = _fewest(candidate, traffic, targets, min(guess, most), most)
            (best if option.outcome.is_kept else failed).append(option)
            best = sorted(best, key=lambda one: one.cost)[:top]
        advance()
    return best, failed


def _fewest(candidate: Candidate, traffic: Traffic, targets: Targets, replicas: int, most: int) -> Option:
    """Searches for the fewest replicas that keep the targets. If `most` will not do, that run's outcome."""

    def tried(replicas: int) -> Option:
        return Option(candidate, replicas, play(candidate.deployment, traffic, replicas, targets))

    too_few, best, misses = 0, None, count(1)
    while not best or best.replicas - too_few > max(1, PRECISION * best.replicas):
        if (option := tried(replicas)).outcome.is_kept:
            best = option
        elif not best and replicas == most:
            return option
        else:
            too_few, is_doubtful = replicas, not best and next(misses) == 2
            if is_doubtful and not (alone := tried(traffic.replicas_for_no_load)).outcome.is_kept:
                return alone
        factor = min(max(1 - option.outcome.margin, 0.4), 2.5) ** ELASTICITY
        if not best:
            replicas = min(math.ceil(replicas * max(factor, 1.1)), most)
        elif too_few:
            replicas = (too_few + best.replicas) // 2
        else:
            replicas = min(math.ceil(replicas * factor), int(replicas * (1 - PRECISION)))
    return best


def _guess(deployment: Deployment, traffic: Traffic, targets: Targets) -> int:
    """Replicas, if each call computed what it adds to the one before, and decoded in a steady batch."""
    calls, seconds = traffic.calls, deployment.cost.seconds
    context = round(fmean(one.prompt_tokens for one in calls))
    reused = sum(min(one.prompt_tokens, after.prompt_tokens) for one in calls for after in one.followers)
    added = max(1, context - reused // len(calls))

    def chunk(tokens: int, first_slot: int) -> Chunk:
        start = context - tokens
        return Chunk([0] * tokens, start, array("i", [first_slot]), start, [SamplerInput(context - 1)])

    prefill_s, outputs = seconds([chunk(added, 0)]), fmean(one.output_tokens for one in calls)
    rates = []
    for size in (1, 2, 4, 8, 16, 32, 64, 128, 256):
        call_s = prefill_s + outputs * seconds([chunk(1, row) for row in range(size)]) / size
        if size == 1 or (size * context <= deployment.kv_tokens and call_s * size / outputs <= targets.tpot):
            rates.append(1 / call_s)
    return math.ceil(traffic.rate * len(calls) / len(traffic.conversations) / max(rates))
