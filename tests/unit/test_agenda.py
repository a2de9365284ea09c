from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched.engine.agenda import Agenda


@settings(derandomize=True, database=None, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.none() | st.integers(1, 20))))
def test_ids_leave_in_the_order_of_their_latest_keys(edits):
    agenda, keys = Agenda(), {}
    for item, key in edits * 20:
        if key is None:
            agenda.discard(item)
            keys.pop(item, None)
        else:
            agenda.put(item, key)
            keys[item] = key

    assert agenda.first() == min(keys.values(), default=None)
    assert [agenda.pop() for _ in range(len(agenda))] == sorted(keys, key=lambda item: (keys[item], item))


def test_moving_an_id_for_ever_does_not_grow_the_heap():
    agenda = Agenda()
    for key in range(10_000):
        agenda.put(1, key)
    assert len(agenda._heap) < 200
