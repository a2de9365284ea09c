"""What an edit leaves besides its own rows: a command for the loop, and a guard against its repeat."""

from collections.abc import Iterable
from typing import Any

from django.db import connections, models
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from django_sched.models.database import PrimaryQuerySet, alias, utcnow
from django_sched.models.dependency import Dependency
from django_sched.models.fields import InstantField
from django_sched.models.task import Task
from django_sched.vendors import vendor_of


class Command(models.Model):
    """Tells the loop to read a task, or one run of it, again: to add it, change it or remove it.

    It does not say which. The rows do, so commands can arrive in any order.
    """

    task_id = models.BigIntegerField(null=True)
    run_id = models.BigIntegerField(null=True)

    objects = PrimaryQuerySet["Command"].as_manager()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"run {self.run_id}" if self.run_id else f"task {self.task_id}"


def notify(*, tasks: Iterable[int] = (), runs: Iterable[int] = (), using: str | None = None) -> None:
    """Call inside the transaction that changes these rows: the commands and NOTIFY wait for its commit."""
    commands = [Command(task_id=pk) for pk in tasks] + [Command(run_id=pk) for pk in runs]
    connection = connections[using or alias()]
    Command.objects.using(connection.alias).bulk_create(commands, batch_size=5_000)
    if commands:
        vendor_of(connection).notify()


@receiver([post_save, post_delete], sender=Task)
def _task_changed(instance: Task, using: str, **kwargs: Any) -> None:
    notify(tasks=[instance.pk], using=using)


@receiver([post_save, post_delete], sender=Dependency)
def _dependency_changed(instance: Dependency, using: str, **kwargs: Any) -> None:
    notify(tasks=[instance.task_id], using=using)


class Submission(models.Model):
    """A POST that the admin has carried out, kept so that a repeat of it does nothing."""

    key = models.CharField(max_length=64, primary_key=True)
    user = models.CharField(max_length=64)
    location = models.TextField()  # where the first one led
    at = InstantField(default=utcnow)

    objects = PrimaryQuerySet["Submission"].as_manager()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()
        indexes = [models.Index(fields=["user", "at"], name="sched_submission_age")]

    def __str__(self) -> str:
        return self.key
