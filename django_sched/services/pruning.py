"""Deletes old history, in small batches and in a thread of its own, so that no job is late for it."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db import connections
from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet, Subquery

from django_sched import conf, limits
from django_sched.db import Store
from django_sched.db.dependencies import DependencyResolver
from django_sched.models import Alert, Cursor, Dependency, Node, PrunedPeriod, Run, RunKey, SetAside, Task
from django_sched.models.database import DatabaseTime, batched, utcnow
from django_sched.models.locks import brief_waits
from django_sched.rules.states import Needs, Reason, State, Trigger
from django_sched.rules.timing import INSTANT
from django_sched.services.base import Service, isolating
from django_sched.vendors import vendor_of

logger = logging.getLogger("django_sched")

BATCH = 500
INTERVAL = timedelta(minutes=10)
FIRST_AFTER = 2
ONE_OFFS_KEPT = timedelta(days=1)
SILENT_NODE = timedelta(hours=1)
PASSES_UNTIL_TRUSTED = 6
"""A reading of the clock is trusted once this many later passes have not read an earlier time."""
WITNESSES = 3
"""How many runs a new scheduler steps back over. Were it to trust a clock that is a month ahead at once, it
would delete nearly all history."""
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


Candidate = tuple[int, int, datetime, str]
"""A run's id, and what its attempts share: task id, time and key."""
SHARED = ("task", "scheduled_for", "key")


class Pruner(Service):
    """Prunes while this scheduler leads, by a time that a clock which is briefly ahead cannot move."""

    failure = "Pruning failed, and will be tried again."
    stop_timeout = 1.0

    def __init__(self) -> None:
        super().__init__("pruner")
        self.leading = False
        self._next_pass = time.monotonic() + FIRST_AFTER
        self._readings = deque[datetime](maxlen=PASSES_UNTIL_TRUSTED + 1)
        self._resumed = 0.0

    def should_log(self, error: Exception) -> bool:
        return True

    def step(self) -> float | None:
        if not self.leading or self.stopping.is_set():
            return None
        if time.monotonic() >= self._next_pass:
            interval, self._resumed = min(INTERVAL, conf.get().keep_runs or INTERVAL), time.monotonic()
            readings = [*self._readings, utcnow()][-PASSES_UNTIL_TRUSTED - 1 :]
            now = trusted_time(readings, interval * PASSES_UNTIL_TRUSTED)
            logger.debug("Pruned %d runs.", prune(now, self._rest))
            self._readings.append(readings[-1])
            self._next_pass = time.monotonic() + interval.total_seconds()
        return self._next_pass - time.monotonic()

    def _rest(self) -> bool:
        """Leave the database and the interpreter to the loop three quarters of the time."""
        stopping = self.stopping.wait(min(3 * (time.monotonic() - self._resumed), 1))
        self._resumed = time.monotonic()
        return not stopping


def trusted_time(readings: list[datetime], margin: timedelta) -> datetime:
    """A time that has surely come, given what the clock read at the latest passes, this one last.

    A scheduler that has just started goes by the history instead. It steps back from run to run, by at least
    `margin` each time, and so past whatever was written while a clock was briefly ahead.
    """
    if len(readings) > PASSES_UNTIL_TRUSTED:
        return min(readings)
    at = readings[-1]
    for _ in range(WITNESSES):
        earlier = Run.objects.filter(scheduled_for__range=(EPOCH, at - margin), finished_at__lte=at - margin)
        at = earlier.aggregate(at=Max("scheduled_for"))["at"] or at
    return at


def prune(now: datetime, go_on: Callable[[], bool] = lambda: True) -> int:
    """Make one pass over all history, asking `go_on` after each batch. Returns how many runs it deleted."""
    deleted, stopped = 0, False

    def prune_tasks(task_ids: list[int]) -> None:
        nonlocal deleted, stopped
        for candidates in _candidates(task_ids, now):
            if stopped:
                return
            for runs in _with_parts(_unneeded(candidates, now)):
                deleted += _delete(runs)
                if stopped := not go_on():
                    return

    _delete(Node.objects.filter(seen__lt=DatabaseTime() - SILENT_NODE.total_seconds()))
    for model in (Alert, Cursor, PrunedPeriod, SetAside):
        _delete(model.objects.filter(~Exists(Task.objects.filter(pk=OuterRef("task")))))
    _delete(RunKey.objects.filter(used_at__lt=now))
    for task_ids in batched(_tasks_with_runs(), BATCH):
        for task_id, error in isolating(prune_tasks, task_ids).items():
            logger.warning("The history of task %d cannot be pruned: %s", task_id, str(error).strip())
        if stopped:
            break
    return deleted


def _tasks_with_runs() -> Iterator[int]:
    """Their ids in order, deleted tasks included. Only MySQL can do DISTINCT without reading every run."""
    ids = Run.objects.order_by("task_id").values_list("task", flat=True)
    # For the subquery below, MySQL would read the runs again for each task.
    if vendor_of(connections[ids.db]).has_quick_distinct:
        yield from ids.distinct()
        return
    following = Subquery(ids.filter(task__gt=OuterRef("pk"))[:1])
    task_id, next_ids = ids.first(), dict[int, int | None]()
    while task_id is not None:
        yield task_id
        if task_id not in next_ids:
            tasks = Task.objects.filter(pk__gte=task_id).order_by("pk")
            next_ids = dict(tasks.values_list("pk", following)[:BATCH])
        task_id = next_ids[task_id] if task_id in next_ids else ids.filter(task__gt=task_id).first()


def _delete(rows: QuerySet[Any]) -> int:
    """Delete the rows that nobody has locked. Returns their number."""
    deleted = 0

    def delete(ids: list[Any]) -> None:
        nonlocal deleted
        with brief_waits():
            free = rows.filter(pk__in=ids).select_for_update(skip_locked=True).values_list("pk", flat=True)
            doomed = rows.model.objects.filter(pk__in=list(free))
            if rows.model is Run:
                PrunedPeriod.extend(doomed)
            deleted += doomed.only("pk").delete()[0]

    for ids in batched(rows.values_list("pk", flat=True), BATCH):
        if errors := isolating(delete, ids):
            error = str(next(iter(errors.values()))).strip()
            logger.warning("%d rows of %s cannot be pruned: %s", len(errors), rows.model.__name__, error)
    return deleted


def _candidates(task_ids: list[int], now: datetime) -> Iterator[list[Candidate]]:
    """The runs that are too old, too many or without a task. Parts are left to go with their step."""
    ended, settings = Run.objects.ended().without_parts(), conf.get()
    if settings.keep_runs:
        cutoff = now - settings.keep_runs
        old = ended.filter(scheduled_for__lt=cutoff, finished_at__lt=cutoff)
        yield from _in_batches(old.filter(task__in=task_ids))
    for task_id in set(task_ids) - set(Task.objects.filter(pk__in=task_ids).values_list("pk", flat=True)):
        yield from _in_batches(ended.filter(task=task_id))
    if cap := settings.keep_runs_per_task:
        sizes = Run.objects.filter(task__in=task_ids, scheduled_for__lte=now).values_list("task")
        for task_id, _size in sizes.annotate(size=Count("*")).filter(size__gt=cap):
            # Runs that ended under a clock that was ahead must not push out the real ones.
            counted = ended.filter(task=task_id, scheduled_for__lte=now, finished_at__lte=now)
            for (oldest_kept,) in counted.order_by("-scheduled_for").values_list("scheduled_for")[
                cap - 1 : cap
            ]:
                yield from _in_batches(counted.filter(scheduled_for__lt=oldest_kept).exclude(_spared(now)))
    yield []  # so that the caller rests even when there is nothing to delete


def _spared(now: datetime) -> Q:
    """The one-off runs that the cap does not take. A retry stays, or its failure would seem to be the end."""
    failed = Q(state=State.FAILED) & ~Q(reason=Reason.CANCELLED)
    return Q(trigger=Trigger.ONE_OFF) & (failed | Q(attempt__gt=1) | Q(finished_at__gt=now - ONE_OFFS_KEPT))


def _in_batches(runs: QuerySet[Run]) -> Iterator[list[Candidate]]:
    page = ordered = runs.order_by("task_id", "scheduled_for", "key", "attempt").values_list(
        "pk", "task", "scheduled_for", "key"
    )
    while batch := list(page[:BATCH]):
        yield batch
        _, task_id, at, key = batch[-1]
        later = Q(task__gt=task_id) | Q(scheduled_for__gt=at) | Q(scheduled_for=at, key__gt=key)
        page = ordered.filter(later, task__gte=task_id)


def _with_parts(run_ids: list[int]) -> Iterator[QuerySet[Run]]:
    """Batches to delete: the steps' parts, then the runs. A step stays whole while any attempt at it does."""
    doomed = set(run_ids)
    steps = Run.objects.steps().filter(pk__in=run_ids)
    for task_id, at, key in set(steps.values_list("task", "scheduled_for", "key")):
        same_time = Run.objects.filter(task=task_id, scheduled_for=at)
        attempts = set(same_time.filter(key=key).values_list("pk", flat=True))
        if attempts <= doomed:
            parts = same_time.parts_of(key).only("key", "part")
            for ids in batched([part.pk for part in parts if part.step_key == key], BATCH):
                yield Run.objects.filter(pk__in=ids)
        else:
            doomed -= attempts
    yield Run.objects.filter(pk__in=doomed)


# Which old runs must stay, because something may still look at them.


def _unneeded(candidates: list[Candidate], now: datetime) -> list[int]:
    """The ids, without each task's latest occurrence and success, or what a coming run may look at."""
    if not candidates:
        return []
    run_ids, task_ids, times, keys = map(set, zip(*candidates, strict=True))
    unfinished = Run.objects.so_far().unfinished()
    dependents = unfinished.filter(task__dependencies__prerequisite__in=task_ids)
    used = {
        pk for ids in dependents.filter(used__isnull=False).values_list("used", flat=True) for pk in ids or ()
    }
    needed = (used & run_ids) | _successes_before_gaps(run_ids) | _latest_runs(task_ids)
    # Each stays with its other attempts: alone, a failed one would pass for the last.
    kept = {
        *(row for ids in batched(needed) for row in Run.objects.filter(pk__in=ids).values_list(*SHARED)),
        *unfinished.filter(task__in=task_ids, scheduled_for__in=times, key__in=keys).values_list(*SHARED),
    }
    # A dependent that has not been paired yet will want the latest occurrence at or before its own.
    # The one after it stays too, to show that none in between has gone.
    spans = defaultdict[int, list[tuple[datetime, datetime]]](list)
    by_prerequisite = dependents.values_list("task__dependencies__prerequisite")
    for task_id, first, last in by_prerequisite.annotate(Min("scheduled_for"), Max("scheduled_for")):
        later = Run.objects.scheduled().filter(task=task_id, scheduled_for__gt=last)
        spans[task_id].append(
            (_latest_until(task_id, first), later.aggregate(at=Min("scheduled_for"))["at"] or last)
        )
    for task_id, since in _open_periods(task_ids, now):
        spans[task_id].append((_latest_until(task_id, since), now))
    return [
        pk
        for pk, task_id, at, key in candidates
        if (task_id, at, key) not in kept and not any(first <= at <= last for first, last in spans[task_id])
    ]


def _successes_before_gaps(run_ids: Collection[int]) -> set[int]:
    """Those of these runs that are the `last_success` of a later run, which could yet be retried."""
    plain = Run.objects.without_own_arguments()
    later = plain.filter(task=OuterRef("task"), scheduled_for__gt=OuterRef("scheduled_for"))
    following = Subquery(later.order_by("scheduled_for", "-attempt").values("state")[:1])
    states = plain.completed().filter(pk__in=run_ids).values_list("pk", following)
    return {pk for pk, state in states if state not in (None, State.COMPLETED)}


def _latest_runs(task_ids: Collection[int]) -> set[int]:
    """The ids of each task's latest run, of the latest that was not skipped, and of its latest success."""
    runs = Run.objects.history().filter(task=OuterRef("pk")).newest_first()
    plain = runs.without_own_arguments()
    wanted = [
        *(runs, runs.exclude(state=State.SKIPPED), runs.completed()),
        runs.occurrences(),  # the input that a `@manual` task gives
        *(plain.exclude(state=State.SKIPPED), plain.completed()),  # the task's state, and `last_success`
        *(runs.scheduled(), runs.scheduled().completed()),  # the inputs of scheduled dependents
    ]
    latest = [Subquery(some.values("pk")[:1]) for some in wanted]
    return {pk for row in Task.objects.filter(pk__in=task_ids).values_list(*latest) for pk in row if pk}


def _latest_until(task_id: int, at: datetime) -> datetime:
    earlier = Run.objects.occurrences().filter(task=task_id, scheduled_for__lte=at).order_by("-scheduled_for")
    times = earlier.values_list("scheduled_for", flat=True)
    return times.filter(is_manual=False).first() or times.first() or at


def _open_periods(task_ids: Collection[int], now: datetime) -> Iterator[tuple[int, datetime]]:
    """For each `needs="all"` edge, the prerequisite, and since when the dependent's next run needs it."""
    edges = Dependency.objects.filter(prerequisite__in=task_ids, needs=Needs.ALL)
    resolver = DependencyResolver(Store(), now)
    for dependent, prerequisite in edges.values_list("task", "prerequisite"):
        resolver.load_prerequisites([dependent])
        runs = Run.objects.so_far().filter(task=dependent)
        # Its next run is one that waits, or that a scheduler is late in making, or else one after now.
        waiting = runs.unfinished().aggregate(at=Min("scheduled_for"))["at"]
        late = Cursor.objects.filter(task=dependent, enabled=True).values_list("next_at", flat=True).first()
        until = min(filter(None, [waiting, late, now])) - INSTANT
        if timeline := resolver.graph.timeline(dependent):
            if (at := timeline.next_after(until)) and (since := resolver.interval(dependent, at)[0]):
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
