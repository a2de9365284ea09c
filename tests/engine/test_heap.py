from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched.rules.heap import IndexedHeap


@settings(derandomize=True, database=None, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.none() | st.integers(1, 20))))
def test_ids_leave_in_the_order_of_their_latest_keys(edits):
    heap, keys = IndexedHeap(), {}
    for item, key in edits * 20:
        if key is None:
            heap.discard(item)
            keys.pop(item, None)
        else:
            heap.put(item, key)
            keys[item] = key

    assert heap.first_key() == min(keys.values(), default=None)
    assert [heap.pop() for _ in range(len(heap))] == sorted(keys, key=lambda item: (keys[item], item))


def test_moving_an_id_for_ever_does_not_grow_the_heap():
    heap = IndexedHeap()
    for key in range(10_000):
        heap.put(1, key)
    assert len(heap._heap) < 200
