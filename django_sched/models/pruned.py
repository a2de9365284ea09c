from datetime import datetime

from django.db import models

from django_sched.models.database import PrimaryQuerySet
from django_sched.models.fields import InstantField
from django_sched.models.run import RunQuerySet
from django_sched.models.task import Task
from django_sched.rules.timing import INSTANT


class PrunedPeriod(models.Model):
    """The time for which a task's history has been pruned. A time in it that has no run may have had one."""

    task = models.OneToOneField(Task, models.CASCADE, primary_key=True, related_name="+", db_constraint=False)
    start = InstantField()
    end = InstantField()

    objects = PrimaryQuerySet["PrunedPeriod"].as_manager()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.task_id}: {self.start} to {self.end}"

    @classmethod
    def extend(cls, runs: RunQuerySet) -> None:
        """Take in the intervals of these runs. Call it in the transaction that deletes them."""
        occurrences = runs.occurrences().values_list("task")
        bounds = models.Min("interval_start"), models.Min("scheduled_for"), models.Max("scheduled_for")
        periods = [
            cls(task_id, min(start or first, first - INSTANT), last)
            for task_id, start, first, last in occurrences.annotate(*bounds)
        ]
        stored = cls.objects.select_for_update().in_bulk([period.pk for period in periods])
        for period in periods:
            old = stored.get(period.pk, period)
            period.start, period.end = min(period.start, old.start), max(period.end, old.end)
        cls.objects.filter(pk__in=list(stored)).delete()
        PrunedPeriod.objects.bulk_create(periods)

    def overlaps(self, start: datetime | None, end: datetime) -> bool:
        """Whether it shares any time with an occurrence's interval."""
        return bool(self.start < end and (start or end - INSTANT) < self.end)
