"""Reading a few runs out of millions: always down an index, and never their large columns."""

from collections import Counter, defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta
from statistics import median
from typing import Any, NamedTuple

from django.db.models import Count, OuterRef, Q, QuerySet, Subquery
from django.utils.translation import gettext as _

from django_sched.models import Run, Task
from django_sched.models.run import RunQuerySet
from django_sched.rules.states import State

LIGHT = (
    "task",
    "scheduled_for",
    "attempt",
    "state",
    "reason",
    "started_at",
    "finished_at",
    "duration",
    "key",
    "part",
    "parts",
    "snoozes",
)
LARGE = ("output", "error", "result", "used", "args", "kwargs", "own_kwargs", "item", "wakes")


def light(*also: str) -> RunQuerySet:
    return Run.objects.only(*LIGHT, *also)


def named(*also: str) -> QuerySet[Run]:
    return light("task__name", *also).select_related("task")


def attempts(run: Run) -> list[Run]:
    """All attempts at this run's occurrence, oldest first."""
    return list(run.attempts().only(*LIGHT))


def made_up(stretch: Run) -> int:
    """How many of a skipped stretch's occurrences have completed since. Zero for any other run."""
    if stretch.covers == 1:
        return 0
    runs = stretch.task.runs.scheduled().filter(
        scheduled_for__range=(stretch.scheduled_for, stretch.covers_until)
    )
    return runs.completed().values("scheduled_for").distinct().count()


class Progress(NamedTuple):
    """How far the parts of a fan-out have come."""

    total: int
    done: int
    failed: int
    running: int

    @property
    def brief(self) -> str:
        text = _("%(done)d/%(total)d, %(failed)d failed") if self.failed else _("%(done)d/%(total)d parts")
        return text % self._asdict()


def progress(step: Run) -> Progress:
    sizes = Counter(dict(step.part_runs().order_by().values_list("state").annotate(size=Count("*"))))
    done = sizes[State.COMPLETED] + sizes[State.SKIPPED]
    return Progress(step.parts or 0, done, sizes[State.FAILED], sizes[State.RUNNING])


def of_each(task_ids: Collection[int], *values: Any) -> dict[int, list[Any]]:
    return {pk: rest for pk, *rest in Task.objects.filter(pk__in=task_ids).values_list("pk", *values)}


def recent(
    task_ids: Collection[int], size: int, which: Q | None = None, since: datetime | None = None
) -> defaultdict[int, list[Run]]:
    """The last `size` runs of each task, oldest first, in two queries."""
    which = (which or Q()) & (Q(scheduled_for__gte=since) if since else Q())
    ranges = Q(pk=None)
    newest = Run.objects.history().filter(which, task=OuterRef("pk")).newest_first()
    for pk, [first] in of_each(task_ids, Subquery(newest.values("scheduled_for")[size - 1 : size])).items():
        ranges |= Q(task=pk, scheduled_for__gte=first or since) if first or since else Q(task=pk)
    found = defaultdict[int, list[Run]](list)
    for run in light().history().filter(which, ranges).order_by("task", "scheduled_for", "attempt"):
        found[run.task_id].append(run)
    for runs in found.values():
        del runs[:-size]
    return found


def usual_durations(task_ids: Collection[int]) -> dict[int, timedelta]:
    """The median of each task's last few successes."""
    found = recent(task_ids, 9, Q(state=State.COMPLETED, duration__isnull=False))
    return {
        pk: timedelta(
            seconds=median(run.duration.total_seconds() for run in runs if run.duration is not None)
        )
        for pk, runs in found.items()
    }
