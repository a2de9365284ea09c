"""The timeline counts up to so many runs, at up to so many different times."""

from datetime import timedelta

import pytest

from django_sched import api
from tests.admin.pages import visit


@pytest.mark.parametrize(
    ("minutes", "counted", "complete"),
    [
        ([10, 20], [1, 1], True),
        ([10, 20, 30, 40, 50], [1, 1, 1], False),
        ([10, 10, 10, 10, 20], [4, 1], True),
        ([10, 10, 10, 10, 10, 10, 10, 20], [7], False),
    ],
)
def test_the_timeline_stops_at_either_limit(world, admin_client, monkeypatch, minutes, counted, complete):
    monkeypatch.setattr("django_sched.admin.timeline.COUNTED_TIMES", 3)
    monkeypatch.setattr("django_sched.admin.timeline.COUNTED_RUNS", 6)
    task = world.add("remind")
    for number, delay in enumerate(minutes):
        api.run_at(task, timedelta(minutes=delay), key=number)
    context = visit(admin_client, "task_timeline").response.context
    assert ([bar["size"] for bar in context["load"]["bars"]], context["complete"]) == (counted, complete)
