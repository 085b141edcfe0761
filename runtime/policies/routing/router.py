"""Keeps the books on a set of replicas, real or simulated, and has a policy choose among them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from sglang_repro.protocol import Clock, Generation
from sglang_repro.runtime.policies.routing.base import ReplicaState, RoutedCall, RouterPolicy
from sglang_repro.runtime.policies.routing.meta_tree import Match, MetaTree
from sglang_repro.runtime.scheduling.sequence import TokenSequence


@dataclass(slots=True)
class _Books:
    calls: int = 0
    queued_tokens: int = 0
    last_call: int = 0
    evicted_used_at: float = -math.inf


class Router:
    """For one thread at a time. A replica's evictions come with its calls' first tokens and ends."""

    def __init__(
        self, policy: RouterPolicy, replicas: Iterable[int], kv_tokens: int, clock: Clock, caches: bool = True
    ) -> None:
        vars(policy).update(_clock=clock, _kv_tokens=kv_tokens)  # It may be a frozen dataclass.
        self.policy, self._kv_tokens, self._clock, self._caches = policy, kv_tokens, clock, caches
        self._books = {number: _Books() for number in replicas}
        self.alive = list(self._books)
        self._tree, self._placed = MetaTree(), 0
        self._keys: dict[RoutedCall, list[int]] = {}
        policy.on_reset()

    def place(self, sequence: TokenSequence) -> RoutedCall:
        self._placed += 1
        now, keys = self._clock.now(), sequence.keys[:]
        call = RoutedCall(keys[:], sequence.origin, sequence.sampling.max_new_tokens, now)
        if not self._caches:
            keys[0] = -self._placed  # So that it shares nothing.
        matches, none = self._tree.matches(keys), Match()
        states = [self._state(one, matches.get(one, none), sequence.reusable, now) for one in self.alive]
        index = self.policy.choose(call, states[:])
        if not isinstance(index, Integral) or not 0 <= int(index) < len(states):
            name = type(self.policy).__name__
            raise ValueError(f"{name}.choose must return an index below {len(states)}, not {index!r}")
        call.replica, call.cached_tokens = states[index].number, states[index].cached_tokens
        books = self._books[call.replica]
        books.calls, books.last_call = books.calls + 1, self._placed
        books.queued_tokens += len(keys) - call.cached_tokens
        self._keys[call] = keys
        self._tree.add(keys, call.replica, now, pins=1)
        return call

    def hear_evictions(self, replica: int, evicted: Iterable[list[int]]) -> None:
        for keys in evicted:
            if (hold := self._tree.forget(keys, replica)) and not hold.pins:
                self._books[replica].evicted_used_at = hold.used_at

    def hear_first_token(self, call: RoutedCall) -> None:
        if call.first_token_at is None:
            call.first_token_at = self._clock.now()
            self._books[call.replica].queued_tokens -= len(self._keys[call]) - call.cached_tokens
            self.policy.on_first_token(call)

    def hear_reply(self, call: RoutedCall, reply: Any) -> None:
        """Its whole reply. `finish` must still follow."""
        output = list(reply.output_ids or ()) if isinstance(reply, Generation) else []
        call.output_tokens = len(output)
        if len(output) > 1:
            self._tree.add(self._keys[call] + output[:-1], call.replica, self._clock.now())
        self.hear_first_token(call)

    def finish(self, call: RoutedCall) -> None:
        keys, books = self._keys.pop(call), self._books[call.replica]
        books.calls -= 1
        self._tree.add(keys, call.replica, self._clock.now(), pins=-1)
        if call.first_token_at is None:
            books.queued_tokens -= len(keys) - call.cached_tokens
        if call.first_token_at is None or not self._caches:  # No eviction of it might ever be reported.
            self._tree.forget(keys[: call.cached_tokens + 1], call.replica)
        self.policy.on_finish(call)

    def lose(self, replica: int) -> None:
        self.alive.remove(replica)
        self._tree.forget_all(replica)

    def flush(self) -> None:
        """Every replica has emptied its cache."""
        for replica in self._books:
            self._tree.forget_all(replica)
        if not self._keys:
            self._books = {number: _Books() for number in self._books}
            self.policy.on_reset()

    def _state(self, number: int, match: Match, reusable: int, now: float) -> ReplicaState:
        books, active = self._books[number], self._tree.pinned_tokens[number]
        return ReplicaState(
            number=number,
            calls=books.calls,
            queued_tokens=books.queued_tokens,
            active_tokens=active,
            free_tokens=max(0, self._kv_tokens - active),
            eviction_age_s=now - books.evicted_used_at,
            last_call=books.last_call,
            cached_tokens=min(match.length, reusable),
            cached_age_s=now - match.used_at,
            sharers=match.pins,
            shared_tokens=min(match.pinned_length, reusable),
        )
