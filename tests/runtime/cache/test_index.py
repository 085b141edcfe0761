import pytest
from hypothesis import given
from hypothesis import strategies as st

import sglang_repro as sgl
from sglang_repro.runtime.cache.ablations import BlockTable, NoCache
from sglang_repro.runtime.cache.pool import SlotPool
from sglang_repro.runtime.cache.radix import RadixTree
from sglang_repro.runtime.policies.eviction.basic import LeastRecentlyUsed
from sglang_repro.runtime.policies.registry import EVICTION_POLICIES


class SmallBlocks(BlockTable):
    granularity = 3


def store(index, keys):
    """Cache the keys as a sequence would, and return its pinned node."""
    held = index.acquire(keys, len(keys))
    index.record_hit(held)
    slots = index.slots_of(held) + index.pool.allocate(len(keys) - held.depth)
    node = index.insert(held, keys, slots).node
    index.pool.free(slots[node.depth :])
    return node


def prefixes(keys, block):
    return {tuple(keys[:length]) for length in range(block, len(keys) + 1, block)}


class Witness(LeastRecentlyUsed):
    def __init__(self):
        self.evicted = []

    def on_evict(self, node):
        keys = [key for part in reversed(list(node.lineage())) for key in part.keys]
        self.evicted.append(prefixes(keys, 1) - prefixes(keys[: -len(node.keys)], 1))


# Keys are opaque: an image's hash must do as well as a token id.
KEYS = st.lists(st.sampled_from([0, 1, -(2**63), 2**63 - 1]), min_size=1, max_size=10)
OPERATIONS = st.lists(
    st.tuples(st.sampled_from(["store", "release", "evict"]), KEYS), min_size=10, max_size=50
)


@pytest.mark.parametrize("kind", [RadixTree, SmallBlocks])
@given(OPERATIONS)
def test_index_agrees_with_a_set_of_prefixes(kind, operations):
    witness = Witness()
    index = kind(SlotPool(1000), witness)
    cached, held, block = set(), [], kind.granularity
    for action, keys in operations:
        if action == "store":
            whole = prefixes(keys, block)
            held.append((store(index, keys), whole))
            cached |= whole
        elif action == "release" and held:
            index.release(held.pop(len(keys) % len(held))[0])
        pinned = set().union(*(whole for _, whole in held))
        if action == "evict":
            evictable = block * len(cached - pinned)
            assert min(len(keys), evictable) <= index.evict(len(keys)) <= evictable
            while witness.evicted:
                cached -= witness.evicted.pop()

        assert pinned <= cached
        assert all(len(prefix) == block or prefix[:-block] in cached for prefix in cached), (
            "an inner node went"
        )
        assert index.evictable_tokens == block * len(cached - pinned)
        assert index.pool.free_tokens == 1000 - block * len(cached)
        for _, probe in operations:
            assert index.match_length(probe, len(probe)) == block * len(prefixes(probe, block) & cached)


@pytest.mark.parametrize(("policy", "victim"), [("fifo", 1), ("lru", 2), ("lfu", 3)])
def test_each_policy_picks_its_own_victim(policy, victim):
    index = RadixTree(SlotPool(100), EVICTION_POLICIES[policy]())
    for key in [1, 2, 2, 2, 3, 1]:
        index.release(store(index, [key] * 4))
    index.evict(1)
    assert [key for key in (1, 2, 3) if not index.match_length([key] * 4, 4)] == [victim]


def test_a_users_policy_sees_inserts_and_hits_and_keeps_state_across_splits():
    class ShortestFirst(sgl.EvictionPolicy):
        hits = 0

        def on_insert(self, node):
            node.policy_state = node.depth

        def on_hit(self, node):
            self.hits += 1

        def priority(self, node):
            return node.policy_state

    policy = ShortestFirst()
    index = RadixTree(SlotPool(100), policy)
    for keys in ([1] * 9, [1, 1, 2], [3] * 5):
        index.release(store(index, keys))
    index.evict(2)
    assert policy.hits == 1
    assert [index.match_length(keys, 3) for keys in ([1, 1, 1], [1, 1, 2], [3, 3, 3])] == [3, 2, 0]


def test_eviction_looks_at_no_node_but_the_victims_parent():
    asked = []

    class Counting(LeastRecentlyUsed):
        def priority(self, node):
            asked.append(node)
            return super().priority(node)

    index = RadixTree(SlotPool(10_000), Counting())
    for key in range(2000):
        index.release(store(index, [key // 10, key, key]))
    asked.clear()
    assert index.evict(20) == 20
    assert len(asked) == 1


def test_no_cache_keeps_nothing():
    index = NoCache(SlotPool(8), LeastRecentlyUsed())
    index.release(store(index, [1, 2, 3]))
    assert (index.match_length([1, 2, 3], 3), index.pool.free_tokens) == (0, 8)
