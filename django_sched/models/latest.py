"""Which of a task's runs have come, and which is its latest."""

from typing import Any, TypeVar

from django.db.models import QuerySet

from django_sched.models.database import utcnow
from django_sched.rules.states import Reason, State, Trigger
from django_sched.rules.timing import CLOCK_TOLERANCE

Runs = TypeVar("Runs", bound=QuerySet[Any])

NEWEST_FIRST = ("-scheduled_for", "-key", "-attempt")
"""For the runs of one task, this is the order of an index."""


def so_far(runs: Runs) -> Runs:
    """Leave out the one-off runs whose time has not come. An index skips them, however many they are."""
    now = utcnow()
    # The margin keeps the runs that were made by a machine whose clock is a little ahead.
    recent = runs.filter(scheduled_for__lte=now + CLOCK_TOLERANCE)
    return recent.exclude(trigger=Trigger.ONE_OFF, scheduled_for__gt=now, due_at=None)


def own_runs(runs: Runs) -> Runs:
    """The runs that show how a task is doing: no parts, and no one-off runs that never came due."""
    whole = so_far(runs).filter(part=None)
    return whole.exclude(trigger=Trigger.ONE_OFF, reason=Reason.CANCELLED, due_at=None)


def latest_first(runs: Runs) -> Runs:
    """Order one task's runs so that the first is its latest. Skipped runs do not count."""
    return own_runs(runs).exclude(state=State.SKIPPED).order_by(*NEWEST_FIRST)
