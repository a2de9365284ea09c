"""Whether scheduled work is getting done. A process can be up and still do nothing."""

from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.db import Error as DatabaseError
from django.db.models import Count, Min
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched.durations import describe_duration
from django_sched.models import Cursor, Node, Run
from django_sched.models.database import utcnow
from django_sched.states import State

OVERDUE = timedelta(minutes=1)
"""How long after its time an occurrence must have become a run."""
STARVED = timedelta(minutes=5)
"""How long runs may wait for workers that take none."""


@dataclass
class Health:
    problems: list[str] = field(default_factory=list)
    leader: str | None = None
    schedulers: int = 0
    workers: int = 0
    busy_workers: int = 0
    backlog: int = 0
    overdue_tasks: int = 0
    overdue_seconds: float = 0

    @property
    def ok(self) -> bool:
        return not self.problems

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def check() -> Health:
    """Never raises for a database that is down: that is one of the problems."""
    try:
        return _examine(utcnow())
    except DatabaseError as error:
        return Health([_("The database cannot be read: %s") % " ".join(str(error).split())])


def _examine(now: datetime) -> Health:
    health = Health(schedulers=Node.objects.alive().filter(remote=False).count())
    if leader := Node.objects.leader():
        health.leader, health.workers = leader.pk, leader.workers
        health.busy_workers, health.backlog = leader.busy, leader.backlog
    elif health.schedulers:
        health.problems.append(_("No scheduler is leading: those that run are stopping or standing by."))
    else:
        health.problems.append(_("No scheduler is running."))

    late = Cursor.objects.filter(next_at__lt=now - OVERDUE, enabled=True, done=False, task__enabled=True)
    found = late.aggregate(size=Count("*"), since=Min("next_at"))
    if size := found["size"]:
        delay = timedelta(seconds=int((now - found["since"]).total_seconds()))
        health.overdue_tasks, health.overdue_seconds = size, delay.total_seconds()
        text = ngettext(
            "%(size)d task is overdue by %(delay)s.", "%(size)d tasks are overdue by up to %(delay)s.", size
        )
        health.problems.append(text % {"size": size, "delay": describe_duration(delay)})

    patience = describe_duration(STARVED)
    if leader and _is_starved(leader, now - STARVED):
        health.problems.append(_("Runs are waiting, and every worker has been busy for over %s.") % patience)
    if Run.objects.filter(state=State.PENDING, sent_at__lt=now - STARVED).exists():
        health.problems.append(_("Runs sent to an executor over %s ago have not started.") % patience)
    return health


def _is_starved(leader: Node, since: datetime) -> bool:
    if not leader.backlog:
        return False
    long_jobs = Run.objects.filter(state=State.RUNNING, owner=leader.pk, started_at__lt=since)
    waiting = Run.objects.filter(state=State.PENDING, due_at__lt=since)
    return long_jobs.count() >= leader.workers and waiting.exists()
