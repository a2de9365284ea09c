"""Keeps the tag index and `Task.closures` right, however the ORM writes a task."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, Self

from django.apps import apps
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched.models import locks
from django_sched.models.database import PrimaryQuerySet, batched, task_model, writing
from django_sched.models.fields import StorageCheck
from django_sched.models.tags import clean_tags, index_tags
from django_sched.schedules import OnClosedDay

if TYPE_CHECKING:
    from django_sched.models.task import Task

CALENDAR_FIELDS = frozenset({"calendar", "calendar_id", "on_closed_day"})
SOURCE_FIELDS = CALENDAR_FIELDS | {"tags"}
"""The fields from which something is derived."""

RESUMED = {"paused_with": "", "stays_paused": False}
"""A resumed task forgets how it was paused."""


class TaskQuerySet(PrimaryQuerySet["Task"]):
    def tagged(self, tags: str | Iterable[str]) -> Self:
        """The tasks that have this tag, or all of these."""
        if not (names := clean_tags(tags)):
            raise ValidationError(_("The tag is blank."))
        if StorageCheck().problem("".join(names)):
            return self.none()
        tasks = self
        for name in names:
            tasks = tasks.filter(tag_rows__name=name)
        return tasks

    def update(self, **values: Any) -> int:
        """`bulk_update` calls this too."""
        if values.get("enabled") is True:
            values = RESUMED | values
        if SOURCE_FIELDS.isdisjoint(values):
            return super().update(**values)
        with writing(self.db):
            ids = list(self.values_list("pk", flat=True))
            count = super().update(**values)
            derive([task_model()(pk=pk) for pk in ids], values, self.db)
        return count

    def bulk_create(self, objs: Iterable["Task"], *args: Any, **kwargs: Any) -> list["Task"]:
        tasks, updated = list(objs), SOURCE_FIELDS.intersection(kwargs.get("update_fields") or ())
        with writing(self.db):
            super().bulk_create(tasks, *args, **kwargs)
            without_id = {task.name.strip(): task for task in tasks if not task.pk}  # as on MySQL
            for names in batched(without_id):
                stored = task_model().objects.using(self.db).filter(name__in=names)
                for name, pk in stored.values_list("name", "pk"):
                    without_id[name].pk = pk
            derive([task for task in tasks if updated or has_derived(task)], None, self.db)
        return tasks


def has_derived(task: "Task") -> bool:
    return bool(task.tags or task.calendar_id)


def derive(tasks: Collection["Task"], written: Collection[str] | None, using: str) -> None:
    """Call it after writing these fields (None for all) of these tasks, in the same transaction."""
    if written is None or "tags" in written:
        index_tags([task.pk for task in tasks], using)
    if written is None or not CALENDAR_FIELDS.isdisjoint(written):
        _copy_calendars({task.pk: task for task in tasks}, using)


def lock_calendars(ids: Iterable[int | None], using: str | None = None) -> dict[int, Any]:
    """The calendars as they are committed. Until this transaction ends, others can use but not edit them.

    Take this lock before any task's, as `Calendar.save` does.
    """
    calendars = apps.get_model("django_sched", "Calendar").objects.using(using)
    rows = locks.shared(calendars.filter(pk__in={pk for pk in ids if pk}).order_by("pk"))
    return {calendar.pk: calendar for calendar in rows}


def _copy_calendars(tasks: dict[int, "Task"], using: str) -> None:
    stored, groups = task_model().objects.using(using), defaultdict(list)
    for ids in batched(tasks):
        rows = stored.filter(pk__in=ids).values_list("pk", "calendar", "on_closed_day", "closures")
        for pk, calendar_id, policy, text in rows:
            groups[calendar_id, policy if policy in OnClosedDay.values else OnClosedDay.SKIP, text].append(pk)
    calendars = lock_calendars((key[0] for key in groups), using)
    for (calendar_id, policy, old), pks in groups.items():
        if calendar_id and calendar_id not in calendars:  # `loaddata` has not reached it yet
            continue
        text = str(calendars[calendar_id].closures(policy)) if calendar_id else ""
        for ids in batched(pks if text != old else ()):
            stored.filter(pk__in=ids).update(closures=text)
        for pk in pks:
            tasks[pk].closures = text
