"""Reading a few runs out of millions: always down an index, and never their large columns."""

from collections import Counter, defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta
from statistics import median
from typing import Any, NamedTuple

from django.db.models import Count, F, OuterRef, Q, QuerySet, Subquery
from django.db.models.expressions import RawSQL
from django.db.models.lookups import Exact, GreaterThan
from django.utils.translation import gettext as _

from django_sched.models import Run, Task
from django_sched.models.database import utcnow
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
MANY = 300


def light(*also: str) -> RunQuerySet:
    return Run.objects.only(*LIGHT, *also)


def named(*also: str) -> QuerySet[Run]:
    return light("task__name", *also).select_related("task")


class Equal(Exact):
    """For the first column of an index that is read backwards. Order by that column first.

    Given `=`, MariaDB may ignore a limit on the second column, and walk through all the future runs.
    MySQL may walk through a backlog in the index of times.
    """

    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        column, _none = self.process_lhs(compiler, connection)
        value, params = self.process_rhs(compiler, connection)
        return f"({column} >= {value} AND {column} <= {value})", (*params, *params)


def of_task(task_id: int) -> Q:
    """Told the id of a busy task, PostgreSQL would expect its runs everywhere, and walk through all runs."""
    return Q(Equal(F("task"), RawSQL("SELECT %s", [task_id])))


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
    """By task, the values of subqueries that read its runs from the newest.

    For several tasks at once, MySQL walks through each one's future runs. So one with many goes alone.
    """
    tasks = Task.objects.filter(pk__in=task_ids)
    times = Run.objects.filter(task=OuterRef("pk")).newest_first().values("scheduled_for")
    crowded = tasks.filter(GreaterThan(Subquery(times[MANY : MANY + 1]), utcnow()))
    alone = list(crowded.values_list("pk", flat=True)) if len(task_ids) > 1 else []
    groups = [tasks.exclude(pk__in=alone), *(Task.objects.filter(pk=pk) for pk in alone)]
    return {pk: rest for group in groups for pk, *rest in group.values_list("pk", *values)}


def recent(
    task_ids: Collection[int], size: int, since: datetime | None = None
) -> defaultdict[int, list[Run]]:
    """The last `size` runs of each task, oldest first."""
    runs = light().history().filter(Q(scheduled_for__gte=since) if since else Q())
    return _last(runs, task_ids, size, "scheduled_for", "key", "attempt")


def timed(task_ids: Collection[int], size: int, **which: Any) -> defaultdict[int, list[Run]]:
    """The last `size` runs of each task to end with a duration, oldest first."""
    runs = light().ended().without_parts().filter(duration__isnull=False, **which)
    return _last(runs, task_ids, size, "finished_at")


def _last(
    runs: QuerySet[Run], task_ids: Collection[int], size: int, *order: str
) -> defaultdict[int, list[Run]]:
    """In two queries: where each task's last runs begin, and then those runs. An index has this `order`."""
    newest = runs.filter(task=OuterRef("pk")).order_by("task_id", *order).reverse()
    # The second column too, since `enqueue_many` gives very many runs the same time.
    edge = (Subquery(newest.values(column)[size - 1 : size]) for column in order[:2])
    ranges = []
    for pk, (at, *tie) in of_each(task_ids, *edge).items():
        own = of_task(pk)
        if at:
            own &= Q((f"{order[0]}__gte", at))
            if any(tie):
                own &= Q((f"{order[0]}__gt", at)) | Q((f"{order[1]}__gte", *tie))
        ranges.append(own)
    found = defaultdict[int, list[Run]](list)
    for run in runs.filter(Q(*ranges, _connector=Q.OR)).order_by("task_id", *order) if ranges else ():
        found[run.task_id].append(run)
    for own_runs in found.values():
        del own_runs[:-size]
    return found


def usual_durations(task_ids: Collection[int]) -> dict[int, timedelta]:
    """The median of each task's last few successes."""
    found = timed(task_ids, 9, reason="")
    return {
        pk: timedelta(
            seconds=median(run.duration.total_seconds() for run in runs if run.duration is not None)
        )
        for pk, runs in found.items()
    }
