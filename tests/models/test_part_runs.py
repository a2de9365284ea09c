"""Reading the parts of a fan-out."""

import pytest

from django_sched import api
from django_sched.models import Run
from tests.testapp.jobs import basic
from tests.world import START


@pytest.mark.django_db
def test_the_last_attempts_are_found_without_a_subquery_for_each_part():
    task = api.add("@manual", basic.echo)
    attempts = [(1, 1), (0, 1), (0, 2), (0, 3), (2, 1), (2, 2)]
    Run.objects.bulk_create(
        Run(task=task, scheduled_for=START, key=f"[{part}]", part=part, attempt=attempt)
        for part, attempt in attempts
    )
    parts = Run(task=task, scheduled_for=START, parts=3).part_runs()

    assert [(run.part, run.attempt) for run in parts] == [(0, 3), (1, 1), (2, 2)]
    plan = parts.explain()
    assert not [sign for sign in ("Nested Loop", "CORRELATED", "DEPENDENT") if sign in plan], plan
