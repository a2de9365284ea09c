"""Which of a task's runs have come, and which is its latest."""

from typing import Any, TypeVar

from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce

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


def for_the_task(runs: Runs) -> Runs:
    """Leave out the runs that have arguments of their own, because those speak only for themselves."""
    return runs.filter(own_kwargs__isnull=True)


def latest_outcome(runs: QuerySet[Any], column: str) -> Coalesce:
    """For a queryset of tasks: a column, never null, of the one among `runs` that gives each its state.

    Skipped runs do not count. A run with arguments of its own counts only if the task has no other kind.
    """
    counted = own_runs(runs).filter(task=OuterRef("pk")).exclude(state=State.SKIPPED)
    latest_first = counted.order_by(*NEWEST_FIRST).values(column)
    return Coalesce(Subquery(for_the_task(latest_first)[:1]), Subquery(latest_first[:1]))
