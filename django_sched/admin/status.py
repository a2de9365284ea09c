"""The status of tasks: worked out for those on a page, and as filters over all of them."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import Case, F, Q, QuerySet, When
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from django_sched import actions, health, schedules
from django_sched.admin import history, queue
from django_sched.models import Cursor, Hold, Run, SetAside, Task, validation
from django_sched.models import database as unreadable
from django_sched.models.calendar import with_old_calendar
from django_sched.models.cursor import forecast
from django_sched.models.database import batched, pks, read, utcnow
from django_sched.models.task import TIMING_FIELDS
from django_sched.rules import policies, timing
from django_sched.rules.states import State
from django_sched.templatetags.display import (
    Links,
    badge,
    brief,
    kind_of,
    moment,
    outcome,
    relative,
    state_label,
    two_lines,
)
from django_sched.text.durations import describe_duration
from django_sched.vendors import vendor_of

Positions = dict[int, timing.ScheduleState]


def action_problem(path: str) -> str:
    try:
        actions.resolve(path)
    except ValidationError as error:
        with suppress(ValidationError):
            if any(map(validation.action_of, read(Task.objects.filter(name=path, action=path)))):
                return ""  # only code enqueues it
        return " ".join(error.messages)
    return ""


def coming(position: timing.ScheduleState, now: datetime) -> Iterator[datetime]:
    """The fire times after `now`."""
    if not (at := position.fires_at):
        return
    schedule = position.timing.parse()
    if at <= now:
        at = schedule.next_after(now - (now - at) % schedule.interval if schedule.interval else now)
    while at := position.timing.clip(at):
        yield at
        at = schedule.next_after(at)


@dataclass
class TaskStatus:
    task: Task
    position: timing.ScheduleState
    problem: str
    set_aside: SetAside | None
    on_hold: bool
    is_overdue: bool
    is_late: bool
    waits_until: datetime | None
    """When the first of its stored runs that wait for their time may start."""
    latest: Run | None
    """The latest run that was not skipped."""
    last_ended: Run | None

    @property
    def badge(self) -> tuple[str, str]:
        """The kind of badge and its words."""
        if self.set_aside:
            return "broken", _("Set aside")
        if self.is_late:
            return "overdue", _("Late")
        if self.latest and self.latest.state == State.RUNNING:
            return kind_of(self.latest), state_label(self.latest)
        if not self.task.enabled:
            return "paused", _("Paused")
        if self.problem:
            return "broken", _("Broken")
        if self.is_overdue:
            return "overdue", _("Overdue")
        if self.on_hold and health.is_overdue(self.position):
            return "paused", _("On hold")
        if self.latest:
            return kind_of(self.latest), state_label(self.latest)
        return "idle", _("Not run yet")

    @property
    def badges(self) -> SafeString:
        """A task can be overdue besides being broken or busy."""
        if self.is_overdue and self.badge[0] != "overdue":
            return format_html("{} {}", badge(*self.badge), badge("overdue", _("Overdue")))
        return badge(*self.badge)

    @property
    def next_at(self) -> datetime | None:
        return _next_start(self.task.pk, self.task.jitter, self.position.fires_at, self.waits_until)

    @property
    def cause(self) -> str:
        """Why the task is set aside or broken."""
        return self.set_aside.cause if self.set_aside else self.problem

    @cached_property
    def schedule(self) -> str:
        try:
            return self.position.timing.parse().describe()
        except ValidationError:
            return self.task.schedule

    @property
    def kind(self) -> str | None:
        return schedules.kind_of(self.task.schedule)

    @property
    def has_clock(self) -> bool:
        return not self.position.problem and self.kind not in ("after", "manual")

    @property
    def zone(self) -> str:
        """The zone of the schedule's times of day, if it has any."""
        return self.position.timing.timezone if self.has_clock and self.kind != "every" else ""

    def next_run(self) -> SafeString:
        if at := self.next_at:
            return two_lines(moment(at, relative(at)), moment(at, brief(at)))
        return format_html('<span class="quiet">{}</span>', self._why_no_next_run())

    def last_result(self, links: Links) -> SafeString:
        if not (run := self.last_ended):
            return format_html('<span class="quiet">{}</span>', _("None yet"))
        at = run.finished_at or run.scheduled_for
        took = "" if run.duration is None else _("took %s, ") % describe_duration(run.duration)
        return two_lines(links.run(run, outcome(run)), format_html("{}{}", took, moment(at, relative(at))))

    def _why_no_next_run(self) -> str:
        if not self.task.enabled:
            return _("Not while paused")
        if self.position.problem:
            return _("Not until it is fixed")
        if self.position.done:
            return _("Done: it runs once")
        if self.kind == "after":
            return _("After its prerequisites")
        return _("When started by hand") if self.kind == "manual" else _("No more fire times")


def _unreadable(task: Task) -> str:
    names = ", ".join(task.unreadable)
    return names and _("The stored value of %s cannot be read. Save the task to replace it.") % names


def statuses(tasks: Collection[Task]) -> dict[int, TaskStatus]:
    positions = forecast(tasks)
    ids = history.of_each(positions.keys(), Run.objects.latest_outcome("pk"), health.last_outcome("pk"))
    runs = {run.pk: run for run in history.light().filter(pk__in={pk for two in ids.values() for pk in two})}
    problems = {path: action_problem(path) for path in {task.action for task in tasks}}
    on_hold = any(map(health.is_overdue, positions.values())) and Hold.objects.exists()
    watched = Task.objects.filter(pk__in=[task.pk for task in tasks if task.deadline])
    late = set(health.late(watched).values_list("pk", flat=True))
    set_aside = SetAside.objects.in_bulk(positions.keys())
    overdue = set(health.overdue().filter(task__in=positions).values_list("task", flat=True))
    waiting = _waiting_until()
    return {
        task.pk: TaskStatus(
            task,
            positions[task.pk],
            _unreadable(task) or positions[task.pk].problem or problems[task.action],
            set_aside.get(task.pk),
            on_hold,
            task.pk in overdue,
            task.pk in late,
            waiting.get(task.pk) if task.enabled else None,
            *map(runs.get, ids.get(task.pk, (0, 0))),
        )
        for task in tasks
    }


def _waiting_until() -> dict[int, datetime]:
    """For each task that has any, the first time of a one-off run, a retry, a snooze or a jittered run."""
    now = utcnow()
    return {pk: max(at, now) for pk, at in queue.first_waiting(after=now).items()}


def _next_start(
    task_id: int, jitter: timedelta | None, fires_at: datetime | None, waits_until: datetime | None
) -> datetime | None:
    return min(
        filter(None, [fires_at and policies.due_at(task_id, jitter, fires_at), waits_until]), default=None
    )


def edited_positions(tasks: QuerySet[Task]) -> Positions:
    """The positions of the tasks whose latest edit no scheduler has applied, so their cursors are stale."""
    same = Q(cursor__schedule=F("schedule"), cursor__restarted_at=F("restarted_at"))
    lost_calendar = Q(calendar=None) & ~Q(cursor__closed_days="")
    other_days = Q(pk__in=with_old_calendar(tasks.filter(calendar__isnull=False)))
    edited = tasks.filter(Q(cursor=None) | ~same | lost_calendar | other_days).order_by()
    found, now = unreadable.read(edited.only(*TIMING_FIELDS).prefetch_related("calendar")), utcnow()
    return {task.pk: timing.reposition(None, task.timing, now)[0] for task in found}


def ids_by_next_run(tasks: QuerySet[Task], edited: Positions, *, descending: bool) -> Any:
    """The ids of the tasks, in order of their next run. Those that have none come last either way."""
    stored = Case(When(enabled=True, cursor__done=False, then="cursor__next_at"))
    times = dict(tasks.order_by("name").values_list("pk", stored))
    times |= {pk: new.fires_at for pk, new in edited.items() if pk in times and new.timing.enabled}
    waiting = _waiting_until()
    moved = Task.objects.filter(Q(jitter__isnull=False) | Q(pk__in=list(waiting)), enabled=True)
    for pk, jitter in moved.order_by().values_list("pk", "jitter"):
        if pk in times:
            times[pk] = _next_start(pk, jitter, times[pk], waiting.get(pk))
    timed = sorted((pk for pk in times if times[pk]), key=lambda pk: times[pk] or 0, reverse=descending)
    return timed + [pk for pk in times if not times[pk]]


def finished(task_ids: Collection[int]) -> list[Task]:
    """Those of these tasks that have a clock, but no fire time to come."""
    tasks = [task for ids in batched(task_ids) for task in unreadable.read(Task.objects.filter(pk__in=ids))]
    tasks = [
        task
        for task in tasks
        if task.once or task.ends_at or schedules.kind_of(task.schedule) in ("at", "rule")
    ]
    positions = forecast(tasks)
    clocked = (task for task in tasks if schedules.kind_of(task.schedule) not in ("after", "manual"))
    return [task for task in clocked if not positions[task.pk].fires_at]


def failing(tasks: QuerySet[Task]) -> QuerySet[Task]:
    with vendor_of(connections[tasks.db]).without_jit():
        return tasks.filter(pk__in=pks(health.failing(tasks).order_by()))


def overdue(tasks: QuerySet[Task]) -> QuerySet[Task]:
    return tasks.filter(pk__in=health.overdue().values("task"))


def broken(tasks: QuerySet[Task], edited: Positions | None = None) -> QuerySet[Task]:
    edited = edited_positions(tasks) if edited is None else edited
    paths = tasks.order_by().values_list("action", flat=True).distinct()
    stored = Cursor.objects.filter(problem__gt="").values_list("task", "problem")
    problems = dict(stored) | {pk: position.problem for pk, position in edited.items()}
    return tasks.filter(
        Q(pk__in=[pk for pk in problems if problems[pk]])
        | Q(action__in=[path for path in paths if action_problem(path)])
    )
