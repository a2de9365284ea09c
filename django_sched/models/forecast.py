"""Where tasks stand, including edits that no scheduler has applied yet."""

from collections.abc import Collection

from django_sched import timing
from django_sched.models import graph
from django_sched.models.cursor import Cursor
from django_sched.models.database import batched, utcnow
from django_sched.models.task import Task


def forecast(tasks: Collection[Task]) -> dict[int, timing.Position]:
    """The position of each task by id, in a number of queries that does not grow with the tasks."""
    positions = _positions(tasks)
    edges = graph.upstream(pk for pk, position in positions.items() if timing.interval_of(position))
    others = Task.objects.in_bulk({prerequisite for _, prerequisite in edges} - positions.keys())
    moved = timing.align(positions | _positions(others.values()), edges, utcnow())
    return {pk: moved[pk][0] if pk in moved else position for pk, position in positions.items()}


def _positions(tasks: Collection[Task]) -> dict[int, timing.Position]:
    now = utcnow()
    stored = {
        cursor.pk: cursor.position
        for ids in batched(task.pk for task in tasks if task.pk)
        for cursor in Cursor.objects.filter(pk__in=ids)
    }
    return {task.pk: timing.reposition(stored.get(task.pk), task.timing, now)[0] for task in tasks}
