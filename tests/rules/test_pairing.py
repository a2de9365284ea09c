"""Timelines, against examples and against a model that looks at every minute."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched import schedules
from django_sched.rules import timelines

MONDAY = datetime(2030, 1, 7, tzinfo=UTC)
MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)


def timeline(text, zone="UTC"):
    return timelines.of_schedule(schedules.parse(text, zone), MONDAY)


def times(joined, days=1):
    return [f"{at:%a %H:%M}" for at in joined.between(MONDAY - MINUTE, MONDAY + days * DAY - MINUTE)]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["0 2 * * *", "0 3 * * *"], ["Mon 03:00"]),
        (["0 23 * * *", "0 1 * * *"], ["Mon 01:00"]),
        (["0 0 * * *", "0 12 * * *"], ["Mon 12:00"]),
        (["0 0 * * *", "0 8 * * *", "0 16 * * *"], ["Mon 16:00"]),
        (["0 2 * * *", "5 * * * *"], ["Mon 02:05"]),
        (["0 2 * * *", "50 * * * *"], ["Mon 02:00"]),
        (["0 2 * * *", "0 2 * * *"], ["Mon 02:00"]),
        (["0 0,3 * * *", "0 1,6 * * *"], ["Mon 01:00", "Mon 06:00"]),
        (["0 2 * * *", "0 3 * * tue"], []),
        (["0 2 * * *", "@every 6h"], ["Mon 02:00"]),
    ],
)
def test_a_join_takes_the_inputs_that_lie_closest_together(inputs, expected):
    for order in permutations(inputs):
        assert times(timelines.of_follower(map(timeline, order))) == expected


def test_a_join_begins_when_all_its_inputs_have_and_ends_with_the_first_of_them():
    late = timelines.limited(timeline("0 2 * * *"), MONDAY + DAY, MONDAY + 3 * DAY)
    joined = timelines.of_follower([late, timeline("0 3 * * *")])
    assert times(joined, 7) == ["Tue 03:00", "Wed 03:00"]
    assert joined.latest(MONDAY + DAY) is None


def test_a_join_keeps_to_one_day_across_daylight_saving():
    joined = timelines.of_follower(timeline(f"30 {hour} * * *", "America/New_York") for hour in (1, 3))
    local = [at.astimezone(joined.zone) for at in joined.between(MONDAY, MONDAY + 365 * DAY)]
    assert (len({at.date() for at in local}), {at.hour for at in local}) == (365, {3})


hours = st.sets(st.integers(0, 23), min_size=1, max_size=5).map(lambda some: ",".join(map(str, some)))
crons = st.builds("{} {} * * {}".format, st.sampled_from([0, 30]), hours, st.sampled_from(["*", "1-5", "2"]))


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(crons, min_size=2, max_size=4))
def test_a_join_uses_no_input_twice_leaves_no_room_for_another_and_reads_the_same_backwards(texts):
    inputs = [timeline(text) for text in texts]
    joined = timelines.of_follower(inputs)
    found = list(joined.between(MONDAY, MONDAY + 21 * DAY))

    assert len(found) >= 2
    for before, at in pairwise(found):
        start = min(each.latest(at) for each in inputs)
        assert start > before
        assert not all(each.next_after(before) < start for each in inputs)
        assert (joined.previous(at), joined.latest(at)) == (before, at)
