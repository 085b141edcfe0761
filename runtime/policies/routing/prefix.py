"""Sends a call where it costs least time: its own to its first token, and what it takes from later calls."""

import math
from collections import Counter
from collections.abc import Sequence

from sglang_repro.runtime.policies.routing.backlog import Backlogs, Work
from sglang_repro.runtime.policies.routing.base import ReplicaState, RoutedCall, RouterPolicy, cheapest

AGE_CLASSES_PER_DOUBLING, CROWDING_POWER = 3, 8


class PrefixRouter(RouterPolicy):
    def on_reset(self) -> None:
        self._backlogs = Backlogs()
        self._prompt_tokens = 0
        self._hits_by_age: Counter[int] = Counter()
        self._ended, self._output_tokens, self._decoding_s = 0, 0, 0.0

    def choose(self, call: RoutedCall, replicas: Sequence[ReplicaState]) -> int:
        backlogs, length = self._backlogs, len(call.tokens)
        best = max(replicas, key=lambda one: (one.cached_tokens, one.sharers))
        # A second copy of a popular prefix will serve about as many calls as now decode from the first.
        beneficiaries = 1 + max(0, best.sharers - backlogs.waiting(best.number))
        # Work delays the calls that follow. The weight grows slowly, so that a burst still spreads.
        weight = 1 + math.log1p(sum(backlogs.waiting(one.number) for one in replicas))
        outputs = self._output_tokens / self._ended if self._ended else call.max_new_tokens

        def cost(one: ReplicaState) -> float:
            shared = max(one.cached_tokens, best.shared_tokens)
            own_s, copy_s = (
                backlogs.seconds(Work.of(*part)) for part in ((length, shared), (shared, one.cached_tokens))
            )
            work_s = (own_s + copy_s / beneficiaries) * (1 + self._worth_of_evicted(one))
            wait_s = backlogs.wait_s(one.number, call.sent_at) + self._wait_for_room_s(one, length, outputs)
            decoding_s = one.calls * outputs / 2 * backlogs.token_s  # They are half done, on average.
            return wait_s + weight * work_s + decoding_s

        chosen = replicas[index := cheapest(replicas, cost)]
        backlogs.add(call, chosen.number, Work.of(length, chosen.cached_tokens))
        self._prompt_tokens += length
        if chosen.cached_tokens > chosen.shared_tokens:
            self._hits_by_age[_age_class(chosen.cached_age_s)] += chosen.cached_tokens - chosen.shared_tokens
        return index

    def on_first_token(self, call: RoutedCall) -> None:
        self._backlogs.remove(call)

    def on_finish(self, call: RoutedCall) -> None:
        self._backlogs.remove(call)
        if call.first_token_at is not None and call.output_tokens is not None:
            self._ended, self._output_tokens = self._ended + 1, self._output_tokens + call.output_tokens
            self._decoding_s += self.now() - call.first_token_at

    def _worth_of_evicted(self, replica: ReplicaState) -> float:
        """For a token: the share of all prompt tokens that hit at an age that this replica cannot keep."""
        if replica.eviction_age_s == math.inf:
            return 0.0
        limit = _age_class(replica.eviction_age_s)
        lost = sum(hits for age, hits in self._hits_by_age.items() if age >= limit)
        return lost / (self._prompt_tokens or 1)

    def _wait_for_room_s(self, replica: ReplicaState, length: int, outputs: float) -> float:
        """This call's wait for room, plus what it adds to later calls'. A pool turns over once a decoding."""
        before = (replica.active_tokens + replica.calls * outputs) / self.pool_tokens()
        after = before + (length - replica.shared_tokens + outputs) / self.pool_tokens()
        # If it does not fit, it waits for one call to end, and then for as many more as it takes.
        own = 1 / replica.calls + after - 1 if after > 1 and replica.calls else 0
        return (own + _crowding(after) - _crowding(before)) * self._decoding_s / (self._ended or 1)


def _crowding(share_in_use: float) -> float:
    """Next to nothing until the pool is nearly full, and then along the tangent."""
    return min(share_in_use, 1) ** CROWDING_POWER + CROWDING_POWER * max(share_in_use - 1, 0)


def _age_class(seconds: float) -> int:
    return math.floor(AGE_CLASSES_PER_DOUBLING * math.log2(max(seconds, 1e-6)))
