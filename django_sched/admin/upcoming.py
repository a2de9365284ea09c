"""When many tasks will be due, as the engine will decide it."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import islice, takewhile
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from django_sched.admin import pairs, pipeline, status
from django_sched.engine.planner import policies
from django_sched.models import Task
from django_sched.rules.pairing import Timeline
from django_sched.rules.timing import INSTANT, Position, Timing

MOST_TIMES = 20_000
"""How many times are worked out for one page. Past that, a task gets only its next one."""
MOST_JOINED = 1_500
COLUMNS = ("schedule", "timezone", "once", "starts_at", "ends_at", "closures", "next_at")

Times = Sequence[datetime]


class Upcoming(NamedTuple):
    times: dict[int, Times]
    """By task. Tasks that are due together share one list."""
    complete: bool


def upcoming(now: datetime, end: datetime) -> Upcoming:
    """The times between `now` and `end` at which the enabled tasks are due, jitter included."""
    enabled = Task.objects.filter(enabled=True)
    times, spare = dict[int, Times](), MOST_TIMES
    for position, ids in _positions(enabled, end).items():
        most = 1 if position.timing.once else max(spare, 1)
        with suppress(ValidationError):  # broken since a scheduler last saw it
            own = list(islice(takewhile(lambda at: at < end, status.coming(position, now)), most))
            times |= dict.fromkeys(ids, own)
            spare -= len(own) + 1
    _add_followers(times, enabled, now, end)
    for pk, jitter in enabled.exclude(jitter=None).values_list("pk", "jitter"):
        if pk in times:
            own = list(times[pk][: max(spare, 1)])
            spare -= len(own)
            times[pk] = sorted(due for at in own if (due := policies.due_at(pk, jitter, at)) < end)
    return Upcoming(times, spare > 0)


def _positions(tasks: QuerySet[Task], end: datetime) -> dict[Position, list[int]]:
    """The tasks that fire before `end`, grouped by position."""
    due = tasks.filter(status.CURSOR_IS_CURRENT, cursor__done=False, cursor__next_at__lt=end)
    groups = defaultdict(list)
    for row in due.values_list("pk", *(f"cursor__{name}" for name in COLUMNS)):
        groups[row[1:]].append(row[0])
    found = defaultdict[Position, list[int]](list)
    for (*values, next_at), ids in groups.items():
        timing = Timing(**dict(zip(COLUMNS, values, strict=False)), enabled=True, restarted_at=end)
        found[Position(timing, next_at)] += ids
    for pk, position in status.edited_positions(tasks):
        found[position._replace(timing=position.timing._replace(restarted_at=end))].append(pk)
    return found


def _add_followers(times: dict[int, Times], enabled: QuerySet[Task], now: datetime, end: datetime) -> None:
    """An `@after` task with one prerequisite has that one's times. The engine is asked about the others."""
    followers, edges = pipeline.followers(enabled), pipeline.all_edges()
    needs = defaultdict(list)
    for edge in edges:
        if edge.task in followers:
            needs[edge.task].append(edge.prerequisite)
    limited = enabled.filter(Q(once=True) | Q(starts_at__isnull=False) | Q(ends_at__isnull=False))
    special = needs.keys() & set(limited.values_list("pk", flat=True)) | {pk for pk in needs if needs[pk][1:]}
    engine = pairs.load(special, edges)

    @cache
    def between(timeline: Timeline | None, most: int) -> Times:
        return list(islice(timeline.between(now, end - INSTANT), most)) if timeline else []

    left = pairs.runs_left(engine, MOST_JOINED)
    with suppress(CycleError):  # written with raw SQL
        for pk in TopologicalSorter(needs).static_order():
            if pk in special:
                times[pk] = between(engine.timeline(pk), left[pk])
            elif pk in needs:
                times[pk] = times.get(needs[pk][0], ())
