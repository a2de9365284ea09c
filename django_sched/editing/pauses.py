"""Pausing and resuming tasks, so that resuming many undoes only the matching pause.

`Task.paused_with` holds the scope of the request that paused a task: `NAME`, `ALL`, or a group and tags.
A task that two requests have paused is marked `stays_paused`. Only its own scope, or its name, resumes it.
"""

from typing import Any

from django.db.models import Q, QuerySet

from django_sched.models.command import notify
from django_sched.models.database import batched, utcnow, writing
from django_sched.models.task import Task

NAME = "name"
ALL = "all"


def pause(tasks: QuerySet[Task], scope: str) -> int:
    """Returns how many were running."""
    with writing():
        paused = tasks.filter(enabled=False).exclude(paused_with=scope)
        if scope == NAME:
            _update(paused.exclude(paused_with=""), stays_paused=True)
            _update(paused, paused_with=scope)
        else:
            _update(paused.filter(stays_paused=False), stays_paused=True)
            _update(paused.filter(paused_with=ALL), paused_with=scope)
        ids = _update(tasks.filter(enabled=True), enabled=False, paused_with=scope, stays_paused=False)
        notify(tasks=ids)
    return len(ids)


def resume(tasks: QuerySet[Task], scope: str) -> int:
    """Returns how many were resumed."""
    if scope != NAME:
        tasks = tasks.filter(Q(stays_paused=False) | Q(paused_with=scope))
    with writing():
        ids = _update(tasks.filter(enabled=False), enabled=True, restarted_at=utcnow())
        notify(tasks=ids)
    return len(ids)


def _update(tasks: QuerySet[Task], **values: Any) -> list[int]:
    ids = list(tasks.order_by("pk").values_list("pk", flat=True))
    for batch in batched(ids):
        Task.objects.filter(pk__in=batch).update(**values)
    return ids
