import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sglang_repro as sgl
from sglang_repro.protocol import Clock, Generation, Origin, SamplingParams, Usage
from sglang_repro.runtime.policies.registry import ROUTERS, build_policy
from sglang_repro.runtime.policies.routing.backlog import Backlogs, Work
from sglang_repro.runtime.policies.routing.base import ReplicaState, RoutedCall
from sglang_repro.runtime.policies.routing.meta_tree import MetaTree
from sglang_repro.runtime.policies.routing.router import Router
from sglang_repro.runtime.scheduling.sequence import TokenSequence

keys = st.lists(st.integers(0, 2), min_size=1, max_size=6)
PREFIX = list(range(1000))


class HandClock(Clock):
    time = 0.0

    def now(self):
        return self.time


class Spy(sgl.RouterPolicy):
    index = 0

    def choose(self, call, replicas):
        self.seen = replicas
        return self.index


def router_of(policy, replicas=2, kv_tokens=10**6, **more):
    policy = build_policy("router", policy, None, 0)
    return Router(policy, range(replicas), kv_tokens, clock := HandClock(), **more), clock


def place(router, tokens, outputs=1):
    return router.place(TokenSequence(tokens, SamplingParams(outputs)))


def end(router, call, outputs=(5,)):
    router.hear_reply(call, Generation("", "length", Usage(), output_ids=tuple(outputs)))
    router.finish(call)


def state(number, **fields):
    zeros = dict.fromkeys(ReplicaState._fields, 0) | {"eviction_age_s": math.inf}
    return ReplicaState(**zeros | fields | {"number": number})


@given(st.lists(st.tuples(st.sampled_from(["add", "pin", "unpin", "forget"]), keys, st.integers(0, 2))), keys)
def test_the_tree_knows_who_holds_what_and_keeps_what_is_in_use(changes, asked):
    def prefixes(replica, path):
        return {(replica, *path[:end]) for end in range(1, len(path) + 1)}

    tree, held, in_flight = MetaTree(), set(), []
    for change, path, replica in changes:
        if change == "forget":
            tree.forget(path, replica)
            held = {one for one in held if one[: len(path) + 1] != (replica, *path)}
        elif change == "unpin" and in_flight:
            replica, path = in_flight.pop(0)
            tree.add(path, replica, 0, pins=-1)
        else:
            tree.add(path, replica, 0, pins=int(change == "pin"))
            in_flight += [(replica, path)] * (change == "pin")
            held |= prefixes(replica, path)
        pinned = set().union(*(prefixes(*one) for one in in_flight))
        held |= pinned
        assert +tree.pinned_tokens == Counter(one[0] for one in pinned)
    lengths = {r: end for end in range(1, len(asked) + 1) for r in range(3) if (r, *asked[:end]) in held}
    assert {replica: match.length for replica, match in tree.matches(asked).items()} == lengths


def test_a_policy_sees_what_was_sent_and_what_has_come_back():
    router, clock = router_of(spy := Spy(), kv_tokens=5000)

    def seen(tokens):
        spy.index = 1
        router.finish(place(router, tokens))  # As if cancelled, so that it leaves no trace.
        assert spy.seen[1].cached_tokens == spy.seen[1].calls == spy.seen[1].queued_tokens == 0
        return spy.seen[0]

    first, second = place(router, PREFIX), place(router, [*PREFIX, 1, 2])
    one = seen([*PREFIX, 9])
    assert (one.calls, one.queued_tokens, one.free_tokens) == (2, 1002, 5000 - 1002)
    assert (one.cached_tokens, one.shared_tokens, one.sharers) == (1000, 1000, 2)
    router.hear_first_token(first)
    assert seen(PREFIX).queued_tokens == 2
    end(router, first, outputs=(7, 8, 9))
    end(router, second)
    clock.time = 4
    one = seen([*PREFIX, 7, 8, 9, 9])
    assert (one.calls, one.cached_tokens, one.cached_age_s, one.free_tokens) == (0, 1002, 4, 5000)
    router.hear_evictions(0, [PREFIX[:41]])
    assert (seen(PREFIX).cached_tokens, seen(PREFIX).eviction_age_s) == (40, 4)
    router.flush()
    assert seen(PREFIX).cached_tokens == 0


def test_without_a_cache_nothing_counts_as_cached_and_nothing_is_kept():
    router, _ = router_of("prefix", caches=False)
    calls = [place(router, PREFIX) for _ in range(4)]
    assert [(call.replica, call.cached_tokens) for call in calls] == [(0, 0), (1, 0)] * 2
    for call in calls:
        end(router, call, outputs=(1, 2, 3))
    assert not router._tree.root.children


@pytest.mark.parametrize("index", [2, -1, None, 0.0])
def test_a_wrong_index_is_refused(index):
    router, _ = router_of(spy := Spy())
    spy.index = index
    with pytest.raises(ValueError, match=r"Spy\.choose must return an index below 2"):
        place(router, PREFIX)


@pytest.mark.parametrize("name", ROUTERS)
def test_every_router_spreads_strangers_and_avoids_the_dead(name):
    router, _ = router_of(name, replicas=4)
    router.lose(1)
    counts = Counter(place(router, [n] * 50).replica for n in range(60))
    assert counts.keys() == {0, 2, 3}
    assert min(counts.values()) >= 18


@pytest.mark.parametrize(
    ("name", "params", "replicas", "chosen"),
    [
        ("least_prefill", {}, [{"queued_tokens": 500, "cached_tokens": 600, "calls": 9}, {}], 0),
        ("least_prefill", {}, [{"queued_tokens": 700, "cached_tokens": 600}, {"calls": 9}], 1),
        ("power_of_two", {}, [{"calls": 2, "cached_tokens": 999}, {"calls": 1}], 1),
        ("cache_aware", {}, [{"cached_tokens": 301, "calls": 64}, {}], 0),
        ("cache_aware", {}, [{"cached_tokens": 300, "calls": 1}, {}], 1),
        ("cache_aware", {}, [{"cached_tokens": 999, "calls": 65}, {}], 1),
        ("cache_aware", {}, [{"cached_tokens": 999, "calls": 300}, {"calls": 200}], 0),
        ("kv_cost", {}, [{"cached_tokens": 600, "active_tokens": 700}, {}], 1),
        ("kv_cost", {}, [{"cached_tokens": 600, "shared_tokens": 600, "active_tokens": 700}, {}], 0),
        ("kv_cost", {"overlap_score_weight": 2}, [{"cached_tokens": 600, "active_tokens": 700}, {}], 0),
    ],
)
def test_the_published_rules(name, params, replicas, chosen):
    (policy := build_policy("router", name, params, 0)).on_reset()
    states = [state(number, **fields) for number, fields in enumerate(replicas)]
    assert policy.choose(RoutedCall(PREFIX, Origin(), 1, 0.0), states) == chosen


def test_a_session_stays_until_its_program_ends():
    (policy := ROUTERS["session"]()).on_reset()
    call, busy = RoutedCall(PREFIX, Origin("a"), 1, 0.0), [state(0, calls=9), state(1)]
    assert policy.choose(call, [state(0), state(1, calls=1)]) == policy.choose(call, busy) == 0
    policy.on_program_end("a")
    assert policy.choose(call, busy) == 1


def test_the_time_of_prefill_is_learned():
    def true_s(work):
        return 0.02 + 1e-4 * work.tokens + 3e-9 * work.pairs

    backlogs, now = Backlogs(), 0.0
    for n in range(1, 17):
        call, work = RoutedCall([], Origin(), 1, now, replica=0), Work.of(5000 * n, 3000 * (n % 3) * (n > 2))
        backlogs.add(call, 0, work)
        call.first_token_at = now = now + true_s(work)
        backlogs.remove(call)
    backlogs.add(RoutedCall([], Origin(), 1, now), 0, work := Work.of(100_000, 60_000))
    assert backlogs.wait_s(0, now + 1) == pytest.approx(true_s(work) - 0.02 - 1)


def test_prefix_keeps_a_burst_together_until_it_is_long():
    router, _ = router_of("prefix")
    placed = [place(router, PREFIX + [-n] * 100).replica for n in range(1, 81)]
    assert set(placed[:16]) == {0}
    assert placed.count(1) >= 20


def test_prefix_follows_a_long_conversation_but_not_into_a_longer_queue():
    router, _ = router_of("prefix")
    end(router, place(router, talk := list(range(20_000))))
    assert place(router, talk + [1] * 5000).replica == 0
    assert place(router, [*talk, 2]).replica == 0
    place(router, talk + [3] * 90_000)
    assert place(router, [*talk, 4]).replica == 1


def test_prefix_copies_a_prefix_from_which_many_calls_decode():
    router, _ = router_of("prefix")
    counts = Counter()
    for n in range(1, 41):
        router.hear_first_token(call := place(router, PREFIX * 4 + [-n], outputs=64))
        counts[call.replica] += 1
    assert counts == {0: 20, 1: 20}


def test_prefix_gives_up_a_short_match_in_a_pool_that_is_nearly_full():
    router, clock = router_of("prefix", kv_tokens=4000)
    for n in (1, 2):  # It learns that prefill is quick, and that a call stays for long.
        call = place(router, [-n] * 100)
        clock.time += 0.01
        router.hear_first_token(call)
        clock.time += 5
        end(router, call)

    def choice(active_tokens):
        replicas = [state(0, cached_tokens=500, active_tokens=active_tokens), state(1)]
        index = router.policy.choose(call := RoutedCall(PREFIX, Origin(), 1, clock.time), replicas)
        call.replica = index
        router.policy.on_finish(call)
        return index

    assert (choice(500), choice(2800)) == (0, 1)


def test_prefix_spares_the_replica_that_would_evict_what_returns():
    policy = router_of("prefix")[0].policy
    returning = RoutedCall(PREFIX, Origin(), 0, 0.0, replica=0)
    policy.choose(returning, [state(0, cached_tokens=900, cached_age_s=60)])
    policy.on_finish(returning)
    replicas = [state(0, eviction_age_s=30), state(1, eviction_age_s=300, last_call=1)]
    assert policy.choose(RoutedCall(PREFIX, Origin(), 0, 0.0), replicas) == 1
