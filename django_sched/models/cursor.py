from django.db import models

from django_sched import limits
from django_sched.models.database import PrimaryQuerySet
from django_sched.models.fields import InstantField
from django_sched.models.task import Task
from django_sched.rules.timing import ScheduleSpec, ScheduleState


class Cursor(models.Model):
    """A task's `ScheduleState`. Its copy of the timing shows up edits that sent no signal."""

    # No constraint here or on runs: the engine's inserts must not wait for an editor's lock on a task.
    task = models.OneToOneField(
        Task, models.CASCADE, primary_key=True, related_name="cursor", db_constraint=False
    )
    schedule = models.CharField(max_length=limits.SCHEDULE_LENGTH)
    timezone = models.CharField(max_length=100)
    enabled = models.BooleanField()
    once = models.BooleanField()
    starts_at = InstantField(null=True)
    ends_at = InstantField(null=True)
    restarted_at = InstantField()
    closures = models.TextField(blank=True, default="", db_default="")
    next_at = InstantField(null=True, db_index=True)
    last_at = InstantField(null=True)
    done = models.BooleanField(default=False)
    problem = models.TextField(blank=True)

    objects = PrimaryQuerySet["Cursor"].as_manager()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.task_id}: {self.next_at}"

    @property
    def position(self) -> ScheduleState:
        timing = ScheduleSpec(*(getattr(self, name) for name in ScheduleSpec._fields))
        return ScheduleState(timing, self.next_at, self.last_at, self.done, self.problem)
