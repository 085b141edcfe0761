import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_repro.runtime.cache.pool import SlotPool


@given(st.lists(st.integers(-6, 12), max_size=60))
def test_pool_agrees_with_a_set_of_free_slots(operations):
    pool, free, held = SlotPool(24), set(range(24)), []
    for operation in operations:
        if operation < 0 and held:
            slots = held.pop(operation % len(held))
            pool.free(slots)
            free |= set(slots)
        elif operation > len(free):
            with pytest.raises(RuntimeError, match="are free"):
                pool.allocate(operation)
        elif operation >= 0:
            slots = pool.allocate(operation)
            assert len(set(slots)) == operation
            assert set(slots) <= free
            free -= set(slots)
            held.append(slots)
        assert pool.free_tokens == len(free)


def test_a_slot_cannot_be_freed_twice():
    pool = SlotPool(4)
    slots = pool.allocate(2)
    pool.free(slots)
    with pytest.raises(RuntimeError, match="twice"):
        pool.free(slots)
