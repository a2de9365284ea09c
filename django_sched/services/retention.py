"""Which old runs must stay, because something may still look at them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime

from django.db.models import Max, Min, OuterRef, Subquery

from django_sched import limits
from django_sched.db import Store
from django_sched.db.pipelines import Pipelines
from django_sched.models import Cursor, Dependency, Run, Task
from django_sched.rules.states import Needs, State
from django_sched.rules.timing import INSTANT

Candidate = tuple[int, int, datetime]
"""(run id, task id, scheduled for)"""


def unneeded(candidates: list[Candidate], now: datetime) -> list[int]:
    """The ids, without each task's latest occurrence and success, or what a coming run may look at."""
    if not candidates:
        return []
    task_ids = {task_id for _, task_id, _ in candidates}
    unfinished = Run.objects.so_far().unfinished()
    kept = _latest_times(task_ids)
    for task_id, at in unfinished.filter(task__in=task_ids).values_list("task", "scheduled_for"):
        kept[task_id].add(at)
    dependents = unfinished.filter(task__dependencies__prerequisite__in=task_ids)
    used = {pk for ids in dependents.values_list("used", flat=True) for pk in ids or ()}
    for pk, task_id, at in candidates:
        if pk in used:  # with its other attempts: alone, a failed one would pass for the last
            kept[task_id].add(at)
    # A dependent that has not been paired yet will want the latest occurrence at or before its own.
    spans = defaultdict[int, list[tuple[datetime, datetime]]](list)
    by_prerequisite = dependents.values_list("task__dependencies__prerequisite")
    for task_id, first, last in by_prerequisite.annotate(Min("scheduled_for"), Max("scheduled_for")):
        spans[task_id].append((_latest_until(task_id, first), last))
    for task_id, since in _open_periods(task_ids, now):
        spans[task_id].append((_latest_until(task_id, since), now))
    return [
        pk
        for pk, task_id, at in candidates
        if at not in kept[task_id] and not any(first <= at <= last for first, last in spans[task_id])
    ]


def _latest_times(task_ids: Collection[int]) -> defaultdict[int, set[datetime]]:
    """For each task, the times of its latest run, of the latest that was not skipped, and of its success."""
    runs = Run.objects.history().filter(task=OuterRef("pk")).order_by("-scheduled_for")
    plain = runs.occurrences().without_own_arguments()
    wanted = [
        *(runs, runs.exclude(state=State.SKIPPED), runs.completed()),
        runs.occurrences(),  # the input that a `@manual` task gives
        *(plain.exclude(state=State.SKIPPED), plain.completed()),  # the task's state, and `last_success`
        *(runs.scheduled(), runs.scheduled().completed()),  # the inputs of scheduled dependents
    ]
    latest = [Subquery(some.values("scheduled_for")[:1]) for some in wanted]
    rows = Task.objects.filter(pk__in=task_ids).values_list("pk", *latest)
    return defaultdict(set, {task_id: set(times) for task_id, *times in rows})


def _latest_until(task_id: int, at: datetime) -> datetime:
    earlier = Run.objects.occurrences().filter(task=task_id, scheduled_for__lte=at).order_by("-scheduled_for")
    times = earlier.values_list("scheduled_for", flat=True)
    return times.filter(is_manual=False).first() or times.first() or at


def _open_periods(task_ids: Collection[int], now: datetime) -> Iterator[tuple[int, datetime]]:
    """For each `needs="all"` edge, the prerequisite, and since when the dependent's next run needs it."""
    edges = Dependency.objects.filter(prerequisite__in=task_ids, needs=Needs.ALL)
    pipelines = Pipelines(Store(), now)
    for dependent, prerequisite in edges.values_list("task", "prerequisite"):
        pipelines.load_prerequisites([dependent])
        runs = Run.objects.so_far().filter(task=dependent)
        # Its next run is one that waits, or that a scheduler is late in making, or else one after now.
        waiting = runs.unfinished().aggregate(at=Min("scheduled_for"))["at"]
        late = Cursor.objects.filter(task=dependent, enabled=True).values_list("next_at", flat=True).first()
        until = min(filter(None, [waiting, late, now])) - INSTANT
        if timeline := pipelines.timeline(dependent):
            if (at := timeline.next_after(until)) and (since := pipelines.interval(dependent, at)[0]):
                yield prerequisite, since
        elif since := (
            runs.occurrences()
            .filter(scheduled_for__lte=until)
            .exclude(state=State.SKIPPED)
            .aggregate(at=Max("scheduled_for"))["at"]
        ):
            # It may never be started again, so keep no more than it takes to exceed the limit.
            inputs = (
                Run.objects.occurrences()
                .so_far()
                .filter(task=prerequisite, attempt=1, scheduled_for__gt=since)
            )
            times = inputs.order_by("-scheduled_for").values_list("scheduled_for", flat=True)
            yield prerequisite, next(iter(times[limits.INPUTS : limits.INPUTS + 1]), since)
