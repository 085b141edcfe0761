from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from sglang_repro.runtime.policies.routing.prefix import MOST_IMBALANCE, MetaTree, PrefixRouter

keys = st.lists(st.integers(0, 2), min_size=1, max_size=6)


@given(st.lists(st.tuples(st.booleans(), keys, st.integers(0, 2))), keys)
def test_the_tree_knows_who_holds_what(changes, asked):
    tree, held = MetaTree(), set()
    for is_added, path, replica in changes:
        if is_added:
            tree.add(path, replica)
            held |= {(replica, *path[:end]) for end in range(1, len(path) + 1)}
        else:
            tree.forget(path, replica)
            held = {one for one in held if one[: len(path) + 1] != (replica, *path)}
    lengths = {r: end for end in range(1, len(asked) + 1) for r in range(3) if (r, *asked[:end]) in held}
    assert tree.matches(asked) == lengths


def test_a_prefix_stays_on_its_replica_until_that_is_too_busy():
    router, prefix = PrefixRouter(2), list(range(1000))
    assert {router.place([*prefix, n]) for n in range(MOST_IMBALANCE)} == {0}
    assert Counter(router.place([*prefix, -n]) for n in range(30 - MOST_IMBALANCE)) == {0: 3, 1: 15}


def test_evictions_are_applied_once_the_router_is_idle():
    router, prefix = PrefixRouter(2), list(range(100))
    first, second = router.place(prefix), router.place([7, 7])
    router.finish(first, prefix, [prefix[:41]])
    assert router.tree.matches(prefix) == {first: 100}
    router.finish(second, [7, 7], [])
    assert router.tree.matches(prefix) == {first: 40}
