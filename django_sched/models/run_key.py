from django.db import models

from django_sched import limits
from django_sched.models.database import PrimaryQuerySet
from django_sched.models.fields import InstantField, NameField
from django_sched.models.task import Task


class RunKey(models.Model):
    """Only a row to lock, so that those who use one task's key take turns. It can be pruned at any time."""

    task = models.ForeignKey(Task, models.CASCADE, related_name="+", db_index=False, db_constraint=False)
    key = NameField(max_length=limits.KEY_LENGTH)
    used_at = InstantField()

    objects = PrimaryQuerySet["RunKey"].as_manager()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["task", "key"], name="sched_run_key_unique")]

    def __str__(self) -> str:
        return self.key
