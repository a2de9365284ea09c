"""Where tasks stand in their schedules: as stored, and with the edits that no scheduler has applied yet."""

from collections.abc import Collection
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.models import dependency
from django_sched.models.database import (
    UNREADABLE,
    Internal,
    batched,
    read,
    read_columns,
    task_model,
    utcnow,
)
from django_sched.models.fields import InstantField
from django_sched.rules import timing
from django_sched.rules.timing import ScheduleSpec, ScheduleState

if TYPE_CHECKING:
    from django_sched.models.task import Task


class Cursor(Internal):
    """A task's `ScheduleState`. Its copy of the timing shows up edits that sent no signal."""

    # No constraint here or on runs: the engine's inserts must not wait for an editor's lock on a task.
    task = models.OneToOneField(
        "django_sched.Task", models.CASCADE, primary_key=True, related_name="cursor", db_constraint=False
    )
    schedule = models.CharField(max_length=limits.SCHEDULE_LENGTH)
    timezone = models.CharField(max_length=100)
    enabled = models.BooleanField()
    once = models.BooleanField()
    starts_at = InstantField(null=True)
    ends_at = InstantField(null=True)
    restarted_at = InstantField()
    # A copy of the calendar as it was. After an edit, it tells which occurrences have run and which have not.
    closed_days = models.TextField(blank=True, default="", db_default="")
    next_at = InstantField(null=True, db_index=True)
    last_at = InstantField(null=True)
    done = models.BooleanField(default=False)
    problem = models.TextField(blank=True)


CURSOR_COLUMNS = [f"cursor__{name}" for name in (*ScheduleSpec._fields, *ScheduleState._fields[1:])]


def forecast(tasks: "Collection[Task]") -> dict[int, ScheduleState]:
    """The position of each task by id, in a number of queries that does not grow with the tasks."""
    positions = _positions(tasks)
    edges = dependency.upstream(pk for pk, position in positions.items() if timing.interval_of(position))
    others = [
        task
        for ids in batched({prerequisite for _task, prerequisite in edges} - positions.keys())
        for task in read(task_model().objects.filter(pk__in=ids))
    ]
    moved = timing.align(positions | _positions(others), edges, utcnow())
    return {pk: moved[pk][0] if pk in moved else position for pk, position in positions.items()}


def _positions(tasks: "Collection[Task]") -> dict[int, ScheduleState]:
    now, ids = utcnow(), [task.pk for task in tasks if task.pk]
    cursors = dict(read_columns(task_model().objects.filter(cursor__isnull=False), ids, *CURSOR_COLUMNS))
    models.prefetch_related_objects([task for task in tasks if task.calendar_id], "calendar")
    return {task.pk: _position(task, cursors.get(task.pk), now) for task in tasks}


def _position(task: "Task", cursor: Any, now: datetime) -> ScheduleState:
    """The task's position. If its times are unusable, the position has a problem and no next time."""
    size = len(ScheduleSpec._fields)
    try:
        stored = (
            ScheduleState(ScheduleSpec(*cursor[:size]), *cursor[size:]) if isinstance(cursor, tuple) else None
        )
        position = timing.reposition(stored, task.timing, now)[0]
        problem = " ".join(task.unreadable.values())
        if position.next_at and position.next_at.year not in limits.YEARS:
            problem = _("Its next time is in the year %d.") % position.next_at.year
    except (*UNREADABLE, ValidationError) as error:
        position = ScheduleState(
            ScheduleSpec(task.schedule, task.timezone, task.enabled, False, None, None, now), None
        )
        problem = _("Its times are unusable: %s") % error
    return position._replace(next_at=None, problem=problem) if problem else position
