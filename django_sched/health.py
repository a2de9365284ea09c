"""Whether scheduled work is getting done. A process can be up and still do nothing."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.db import Error as DatabaseError
from django.db.models import Exists, Expression, Min, OuterRef, Q, QuerySet
from django.utils.text import Truncator
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import conf
from django_sched.models import Cursor, Hold, Lease, Node, Run, SetAside, Task
from django_sched.models.database import UNREADABLE, DatabaseTime, utcnow
from django_sched.rules.states import UNFINISHED, Reason, State
from django_sched.rules.timing import ScheduleState
from django_sched.text.durations import describe_duration

OVERDUE = timedelta(minutes=1)
"""How long after its time an occurrence must have become a run."""
LONGEST_WAIT = timedelta(minutes=1)
"""How long a run may wait for a worker."""
LONGEST_REMOTE_WAIT = timedelta(minutes=5)
LOOKED_AT = 50_000
"""The most pending runs that are searched for one that no remote worker has taken."""
AHEAD = timedelta(minutes=15)
"""How far a stored time of something that has happened may lie in the future."""
NAMED = 10
"""The most tasks or schedulers that one kind of problem names."""
CAUSE_CHARACTERS = 300


@dataclass
class Health:
    problems: list[str] = field(default_factory=list)
    hold: dict[str, str | bool] | None = None
    leader: str | None = None
    schedulers: int = 0
    workers: int = 0
    busy_workers: int = 0
    backlog: int = 0
    overdue_tasks: int = 0
    overdue_seconds: float = 0
    set_aside_tasks: int = 0
    bad_schedules: int = 0
    schedulers_without_workers: int = 0
    longest_wait_seconds: float = 0
    times_ahead: int = 0

    @property
    def ok(self) -> bool:
        return not self.problems

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def check() -> Health:
    """Read the state of scheduling. A database that is down is one of the problems, and raises nothing."""
    health, now = Health(), utcnow()
    for problems in (
        _hold(health),
        _schedulers(health),
        _set_aside(health),
        _bad_schedules(health),
        _overdue(health, now),
        _unclaimed(health, now),
        _times_ahead(health, now),
    ):
        try:
            health.problems += problems
        except UNREADABLE as error:
            health.problems.append(_("A stored value cannot be read: %s") % _one_line(error))
        except DatabaseError as error:
            return Health([_("The database cannot be read: %s") % _one_line(error)])
    return health


def is_overdue(position: ScheduleState) -> bool:
    return bool(position.fires_at and position.fires_at < utcnow() - OVERDUE)


def overdue() -> QuerySet[Cursor]:
    """The stored positions for which `is_overdue` holds. Nothing counts as overdue during a hold."""
    late = Cursor.objects.filter(next_at__lt=utcnow() - OVERDUE, enabled=True, done=False, task__enabled=True)
    return late.filter(~Exists(Hold.objects.all()))


def last_outcome(column: str) -> Expression:
    """For a queryset of tasks: this column of the run that says whether each is failing. No cancel does."""
    ended = Run.objects.exclude(state__in=UNFINISHED).exclude(reason=Reason.CANCELLED)
    return ended.latest_outcome(column, by_end=True)


def failing(tasks: QuerySet[Task]) -> QuerySet[Task]:
    return tasks.alias(last=last_outcome("state")).filter(last=State.FAILED)


def late(tasks: QuerySet[Task]) -> QuerySet[Task]:
    """Those whose last deadline was missed, until that occurrence or a later one completes."""
    since = (
        Run.objects.occurrences()
        .completed()
        .filter(task=OuterRef("pk"), scheduled_for__gte=OuterRef("deadline_state__late_for"))
    )
    same_kind = Q(is_manual=False) | Q(scheduled_for=OuterRef("deadline_state__late_for"))
    watched = tasks.filter(enabled=True, deadline_state__late_for__isnull=False).exclude(deadline="")
    return watched.filter(~Exists(since.filter(same_kind)))


def _hold(health: Health) -> Iterator[str]:
    for hold in Hold.objects.all():
        health.hold = health.hold or hold.as_dict()
        yield hold.describe()


def _schedulers(health: Health) -> Iterator[str]:
    nodes = Node.objects.defer("started_at").order_by("pk")
    alive = list(nodes.alive().filter(remote=False))
    health.schedulers = len(alive)
    if leader := nodes.leader():
        health.leader, health.workers, health.busy_workers = leader.pk, leader.workers, leader.busy
        health.backlog, health.longest_wait_seconds = leader.backlog, leader.longest_wait
    elif alive:
        yield _("No scheduler is leading: those that run are stopping or standing by.")
    else:
        yield _("No scheduler is running.")
    broken = [node for node in alive if node.problem]
    health.schedulers_without_workers = len(broken)
    for node in broken[:NAMED]:
        text = _("Scheduler %(name)s cannot start workers: %(cause)s")
        yield text % {"name": node.pk, "cause": _one_line(node.problem)}
    if health.longest_wait_seconds > LONGEST_WAIT.total_seconds():
        wait = timedelta(seconds=int(health.longest_wait_seconds))
        yield _("Runs have waited for a worker for up to %s.") % describe_duration(wait)


def _set_aside(health: Health) -> Iterator[str]:
    rows = SetAside.objects.filter(task__in=Task.objects.all())
    health.set_aside_tasks = rows.count()
    for name, cause in rows.order_by("since", "pk").values_list("task__name", "cause")[:NAMED]:
        yield _("Task %(name)r is set aside: %(cause)s") % {"name": name, "cause": _one_line(cause)}
    if (more := health.set_aside_tasks - NAMED) > 0:
        yield ngettext("%d more task is set aside.", "%d more tasks are set aside.", more) % more


def _bad_schedules(health: Health) -> Iterator[str]:
    rows = Cursor.objects.filter(problem__gt="", task__enabled=True)
    health.bad_schedules = rows.count()
    named = rows.order_by("pk").values_list("task__name", "problem")[: min(NAMED, health.bad_schedules)]
    for name, cause in named:
        yield _("Task %(name)r cannot be scheduled: %(cause)s") % {"name": name, "cause": _one_line(cause)}
    if (more := health.bad_schedules - NAMED) > 0:
        yield ngettext("%d more task cannot be scheduled.", "%d more tasks cannot be scheduled.", more) % more


def _overdue(health: Health, now: datetime) -> Iterator[str]:
    health.overdue_tasks = size = overdue().count()
    if since := overdue().aggregate(since=Min("next_at"))["since"]:
        delay = timedelta(seconds=int((now - since).total_seconds()))
        health.overdue_seconds = delay.total_seconds()
        text = ngettext(
            "%(size)d task is overdue by %(delay)s.", "%(size)d tasks are overdue by up to %(delay)s.", size
        )
        yield text % {"size": size, "delay": describe_duration(delay)}


def _unclaimed(health: Health, now: datetime) -> Iterator[str]:
    first = Run.objects.taken_up()[:LOOKED_AT].aggregate(first=Min("sent_at"))["first"]
    if not health.hold and first and first < now - LONGEST_REMOTE_WAIT:
        yield _("Runs sent to an executor over %s ago have not started.") % describe_duration(
            LONGEST_REMOTE_WAIT
        )


def _times_ahead(health: Health, now: datetime) -> Iterator[str]:
    """Look for what a clock that was ahead has left. A leader whose clock is right mends the cursors."""
    tasks = Task.objects.filter(cursor__last_at__gt=now + AHEAD, cursor__done=False, enabled=True)
    limit = DatabaseTime() + (AHEAD + conf.get().lease).total_seconds()
    nodes = Node.objects.filter(seen__gt=limit).count()
    leases = Lease.objects.filter(name=Lease.SCHEDULER, expires__gt=limit).count()
    size = tasks.count()
    health.times_ahead = size + nodes + leases
    if size:
        text = ngettext(
            "%(size)d task has stored times far ahead of the clock: %(names)s.",
            "%(size)d tasks have stored times far ahead of the clock, among them %(names)s.",
            size,
        )
        names = tasks.order_by("pk").values_list("name", flat=True)[:NAMED]
        yield text % {"size": size, "names": ", ".join(map(repr, names))}
    if nodes or leases:
        yield _("The lease or a scheduler's heartbeat lies far ahead of the database's clock.")


def _one_line(cause: object) -> str:
    """The cause, shortened. Of a traceback, only the last line says what went wrong."""
    text = str(cause).strip()
    if "Traceback (most recent call last)" in text:
        text = text.splitlines()[-1]
    return Truncator(" ".join(text.split())).chars(CAUSE_CHARACTERS)
