"""Each published policy has the property that its paper claims, set against one that lacks it."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sglang_repro as sgl
from sglang_repro.runtime.benchmarks.eviction import one_at_a_time
from sglang_repro.runtime.policies.registry import EVICTION_POLICIES, SCHEDULE_POLICIES
from tests.support.simulation import Simulation


def text(name, length):
    return [name * 1000 + at for at in range(length)]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    schedule=st.sampled_from(list(SCHEDULE_POLICIES)),
    eviction=st.sampled_from(list(EVICTION_POLICIES)),
    cache=st.sampled_from(["radix", "radix", "table"]),
    host_kv_tokens=st.sampled_from([0, 30, 400]),
)
def test_every_policy_and_tier_serves_any_traffic_from_the_right_kv(seed, **options):
    """The simulation checks each slot that is read, and that none is lost."""
    rng, simulation = random.Random(seed), Simulation(90, step_tokens=40, **options)
    contexts = {name: [] for name in "abcde"}
    for _ in range(25):
        name = rng.choice("abcde")
        contexts[name] = [*contexts[name][: rng.choice([0, 20, 50])], *rng.choices(range(3), k=12)]
        simulation.add(contexts[name], rng.choice([1, 3, 25]), program=name, tenant=name)
        for _ in range(rng.randrange(4)):
            simulation.step()
        if rng.random() < 0.15 and simulation.live:
            simulation.cancel(rng.choice(simulation.live))
        if rng.random() < 0.15:
            simulation.scheduler.policies.tell("on_program_end", name)
        if rng.random() < 0.05:
            simulation.scheduler.flush()
    simulation.run()
    simulation.scheduler.flush()
    assert simulation.scheduler.index.pool.free_tokens == 90


@pytest.mark.parametrize(("eviction", "kept"), [("lru", 0), ("slru", 19)])
def test_slru_keeps_what_was_used_twice_through_a_scan(eviction, kept):
    hot, scan = text(0, 20), [text(name, 20) for name in range(1, 20)]
    assert one_at_a_time([hot, hot, *scan, hot], 100, eviction)[-1] == kept


def test_slru_lets_go_of_what_outgrows_the_protected_segment():
    twice = [text(name, 20) for name in range(6) for _ in range(2)]
    scan = [text(name, 20) for name in range(10, 20)]
    found = [one_at_a_time([*twice, *scan, text(name, 20)], 120, "slru")[-1] for name in (0, 5)]
    assert found == [0, 19]


@pytest.mark.parametrize(("eviction", "hits"), [("lru", range(1)), ("next_use", range(16, 25))])
def test_next_use_keeps_the_agents_that_run_soonest_where_lru_misses_every_time(eviction, hits):
    simulation, found = Simulation(70, eviction=eviction), 0
    for turn in range(32):  # Four agents in a cycle, and room for three.
        sequence = simulation.add([*text(turn % 4, 20), 10**6 + turn], program="flow", hints={"next_use": 4})
        simulation.run()
        found += sequence.cached_tokens == 20
    assert found in hits


def agent_beside_strangers(tool_steps, **options):
    """What an agent finds cached on each return from its tool, while other prompts stream through."""
    simulation, found, strangers = Simulation(100, **options), [], iter(range(1, 1000))
    for wait in tool_steps:
        turn = simulation.add(text(0, 40), program="agent", hints={"tool": "search"})
        simulation.run()
        found.append(turn.cached_tokens)
        for _ in range(wait):
            simulation.add(text(next(strangers), 30))
            simulation.step()
    return found[1:]


def test_ttl_keeps_a_context_across_a_short_tool_call_and_not_a_long_one():
    assert agent_beside_strangers([4, 4, 12, 0]) == [0, 0, 0]
    assert agent_beside_strangers([4, 4, 12, 0], eviction="ttl", eviction_params={"seconds": 5}) == [
        39,
        39,
        0,
    ]


@pytest.mark.parametrize(("tokens_per_s", "found"), [(4, 39), (40, 0)])
def test_ttl_learns_to_hold_only_if_a_hit_saves_more_than_the_tool_takes(tokens_per_s, found):
    params = {"prefill_tokens_per_s": tokens_per_s}
    assert agent_beside_strangers([4] * 5, eviction="ttl", eviction_params=params)[1:] == [found] * 3


def test_a_hold_gives_way_when_nothing_else_could_run():
    simulation = Simulation(100, eviction="ttl", eviction_params={"seconds": 10**6})
    simulation.add(text(0, 60), program="agent")
    simulation.run()
    assert simulation.scheduler.index.available_tokens == 40
    assert simulation.add(text(1, 90)) in simulation.step()


def mean_completion(schedule):
    """Two long programs and a stream of short ones, in a pool that runs one call at a time."""
    simulation = Simulation(30, schedule=schedule, starvation_steps=None)
    left, started, waits, names = {}, {}, [], iter(range(1000))

    def call(program):
        left[program] -= 1
        simulation.add(text(next(names), 20), outputs=4, program=program)

    for step in range(400):
        for program in (
            ["long 1", "long 2"] if step == 0 else [f"short {step}"] * (step % 16 == 0 and step < 200)
        ):
            left[program], started[program] = 20 if step == 0 else 1, step
            call(program)
        simulation.step()
        while simulation.finished:
            program = simulation.finished.pop().origin.program
            call(program) if left[program] else waits.append(step - started[program])
    assert len(waits) == len(started)
    return sum(waits) / len(waits)


def test_las_lets_short_programs_past_long_ones_and_so_lowers_the_mean_completion_time():
    assert mean_completion("las") < 0.9 * mean_completion("fcfs")


def two_tenants(schedule, **options):
    """The widest gap between two backlogged tenants' computed tokens, and the tokens found cached."""
    simulation, computed, gap = Simulation(70, schedule=schedule, **options), Counter(), 0
    for number in range(80):
        prompt = text(number % 2, 40) + text(10 + number, 10)
        simulation.add(prompt, tenant="ab"[number % 2])
    while len({sequence.origin.tenant for sequence in simulation.live}) == 2:
        for sequence, chunk in simulation.step().items():
            computed[sequence.origin.tenant] += len(chunk.tokens)
        gap = max(gap, abs(computed["a"] - computed["b"]))
    simulation.run()
    return gap, sum(sequence.cached_tokens for sequence in simulation.finished)


def test_fair_lpm_bounds_the_gap_between_tenants_and_keeps_most_of_the_hits():
    (greedy_gap, most_hits), (_, fewest_hits) = two_tenants("lpm"), two_tenants("fcfs")
    gap, hits = two_tenants("fair_lpm", schedule_params={"quantum": 120})
    assert gap <= 2 * (120 + 50) < greedy_gap
    assert hits > 0.8 * most_hits > 4 * fewest_hits


def order_and_worst_wait(schedule, **options):
    """The paper's model: each user has four requests with one prefix, and they arrive shuffled, at a pace."""
    prompts = [text(number % 12, 40) + text(100 + number, 4) for number in range(48)]
    random.Random(0).shuffle(prompts)
    simulation = Simulation(47, schedule=schedule, starvation_steps=None, step_tokens=4, **options)
    arrived, waits = {}, {}
    for step in range(600):
        if step < 48 and prompts:
            arrived[simulation.add(prompts.pop())] = step
        simulation.step()
        waits |= {one.arrival: step - arrived[one] for one in simulation.finished if one.arrival not in waits}
    assert len(waits) == 48
    return list(waits), max(waits.values())


def test_k_lpm_is_arrival_order_at_one_and_beats_it_on_the_worst_wait_beyond():
    fcfs = order_and_worst_wait("fcfs")
    assert order_and_worst_wait("k_lpm", schedule_params={"k": 1}) == fcfs
    assert order_and_worst_wait("k_lpm", schedule_params={"k": 4})[1] < 0.6 * fcfs[1]


@pytest.mark.parametrize(("schedule", "params", "place"), [("lpm", {}, 21), ("k_lpm", {"k": 4}, 4)])
def test_k_lpm_serves_the_oldest_request_within_k_admissions(schedule, params, place):
    simulation = Simulation(47, schedule=schedule, schedule_params=params, starvation_steps=None)
    simulation.add(text(0, 44))
    simulation.run()
    cold = simulation.add(text(1, 44))
    for number in range(20):
        simulation.add(text(0, 40) + text(10 + number, 4))
    simulation.run()
    assert simulation.finished.index(cold) == place


def chats(seed):
    """Most texts are never continued, and one that has been is likely to be again."""
    rng, due, prompts = random.Random(seed), {}, []
    for now in range(900):
        before = due.pop(now, [])
        prompts.append(before + text(now, 6))
        if rng.random() < (0.8 if before else 0.2) and len(before) < 40:
            due[now + rng.randint(15, 40)] = prompts[-1]
    return prompts


def drifting(seed):
    """What LRU is made for."""
    rng = random.Random(seed)
    return [[*text(now // 10 - int(rng.expovariate(0.2)) + 99, 12), now] for now in range(500)]


@pytest.mark.parametrize(("traffic", "kv_tokens", "gain"), [(chats, 160, 1.5), (drifting, 150, 0.98)])
def test_adaptive_learns_the_traffic_and_belady_bounds_it(traffic, kv_tokens, gain):
    hits = {name: sum(one_at_a_time(traffic(0), kv_tokens, name)) for name in ("lru", "adaptive", "belady")}
    assert 0 < gain * hits["lru"] < hits["adaptive"] < hits["belady"]


@pytest.mark.parametrize("kv_tokens", [200, 9000, 20000])
def test_belady_keeps_every_token_that_will_be_needed_in_a_pool_of_any_size(kv_tokens):
    """Between a text's two uses, a pool's worth goes by that nobody needs again."""
    needed = [text(number, 5 + number) for number in range(8)]
    noise = [text(number, 100) for number in range(100, 102 + kv_tokens // 100)]
    again = [[*one, 999] for one in needed]
    cached = one_at_a_time(needed + noise + again, kv_tokens, "belady")
    assert cached[-len(needed) :] == list(map(len, needed))


def test_adaptive_forgets_at_a_flush_so_a_repeat_knows_no_future():
    policy, prompts = EVICTION_POLICIES["adaptive"](), chats(1)[:200]
    assert one_at_a_time(prompts, 160, policy) == one_at_a_time(prompts, 160, policy)


@pytest.mark.parametrize(("host_kv_tokens", "found"), [(0, 0), (200, 39)])
def test_evicted_kv_comes_back_from_the_host(host_kv_tokens, found):
    simulation = Simulation(60, host_kv_tokens=host_kv_tokens)
    for name in (0, 1, 0):
        last = simulation.add(text(name, 40))
        simulation.run()
    assert last.cached_tokens == simulation.scheduler.counts.host_cached_tokens == found


def test_a_policy_chooses_whom_to_preempt_and_the_lost_work_is_counted():
    class OldestGoes(sgl.SchedulePolicy):
        def victim(self, running):
            return running[0]

    for schedule, preempted in (("lpm", [0, 1]), (OldestGoes, [1, 0])):
        simulation = Simulation(80, schedule=schedule)
        sequences = [simulation.add(text(name, 10), outputs=50) for name in range(2)]
        simulation.run()
        counts = simulation.scheduler.counts
        assert [min(sequence.preemptions, 1) for sequence in sequences] == preempted
        assert 0 < counts.preempted_tokens == counts.computed_tokens - 2 * 59


def test_a_backlog_overrules_the_policy_only_once_in_so_many_admissions():
    simulation = Simulation(50, starvation_steps=5)
    simulation.add(text(0, 10))
    simulation.run()
    cold = [simulation.add(text(name, 30), outputs=3) for name in range(1, 5)]
    simulation.scheduler.counts.forward_passes += 1
    for number in range(60):
        simulation.add(text(0, 10) + text(10 + number, 20), outputs=3)
    simulation.run()
    places = [simulation.finished.index(sequence) for sequence in cold]
    assert places == [3, 9, 15, 21]
