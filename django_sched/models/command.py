"""What an edit leaves besides its own rows: a command for the loop, and a guard against its repeat."""

import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from django.db import connections, models
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from django_sched.models.database import Internal, alias, utcnow
from django_sched.models.dependency import Dependency
from django_sched.models.fields import InstantField
from django_sched.models.task import Task
from django_sched.vendors import vendor_of

ANNOUNCED_AHEAD = timedelta(minutes=1)
QUIET, COVERED = timedelta(milliseconds=20), timedelta(milliseconds=100)
"""After announcing a lane, a process is quiet for a moment about runs that are at most this much older.

So the leader looks again after that moment, and that far back.
"""
REMEMBERED_LANES = 1_000

_announced: dict[str, tuple[float, datetime]] = {}


class Command(Internal):
    """Tells the loop to read a task, or one run of it, again: to add it, change it or remove it.

    It does not say which. The rows do, so commands can arrive in any order.
    """

    task_id = models.BigIntegerField(null=True)
    run_id = models.BigIntegerField(null=True)


def notify(*, tasks: Iterable[int] = (), runs: Iterable[int] = (), using: str | None = None) -> None:
    """Call inside the transaction that changes these rows: the commands and NOTIFY wait for its commit."""
    commands = [Command(task_id=pk) for pk in tasks] + [Command(run_id=pk) for pk in runs]
    connection = connections[using or alias()]
    Command.objects.using(connection.alias).bulk_create(commands, batch_size=5_000)
    if commands:
        vendor_of(connection).notify()


def announce(lane: str, ready_at: datetime | None) -> None:
    """Call after storing runs in a lane. The leader would find them anyway, but later.

    A transaction with a NOTIFY holds a server-wide lock while it commits, so this one follows the caller's.
    """
    connection = connections[alias()]
    if ready_at and vendor_of(connection).can_notify and ready_at <= utcnow() + ANNOUNCED_AHEAD:
        if connection.in_atomic_block or connection.get_autocommit():
            connection.on_commit(lambda: _announce(lane, ready_at), robust=True)
        else:  # Django cannot tell when it commits
            vendor_of(connection).notify(f"{ready_at.isoformat()} {lane}")


def _announce(lane: str, ready_at: datetime) -> None:
    quiet_until, covers_from = _announced.get(lane, (0, ready_at))
    if time.monotonic() >= quiet_until or ready_at < covers_from:
        if len(_announced) >= REMEMBERED_LANES:
            _announced.clear()
        _announced[lane] = time.monotonic() + QUIET.total_seconds(), ready_at - COVERED
        vendor_of(connections[alias()]).notify(f"{ready_at.isoformat()} {lane}")


@receiver([post_save, post_delete], sender=Task)
def _task_changed(instance: Task, using: str, **kwargs: Any) -> None:
    notify(tasks=[instance.pk], using=using)


@receiver([post_save, post_delete], sender=Dependency)
def _dependency_changed(instance: Dependency, using: str, **kwargs: Any) -> None:
    notify(tasks=[instance.task_id], using=using)


class Submission(Internal):
    """A POST that the admin has carried out, kept so that a repeat of it does nothing."""

    key = models.CharField(max_length=64, primary_key=True)
    user = models.CharField(max_length=64)
    location = models.TextField()  # where the first one led
    at = InstantField(default=utcnow)

    class Meta(Internal.Meta):
        indexes = [models.Index(fields=["user", "at"], name="sched_submission_age")]
