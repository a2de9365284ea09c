from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Self

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator
from django.db import models
from django.db.models.signals import post_save
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from django_sched import limits, schedules
from django_sched.models import validation
from django_sched.models.cursor import forecast
from django_sched.models.database import PrimaryQuerySet, Readable, batched, read, utcnow, writing
from django_sched.models.fields import InstantField, NameField, StorageCheck, TextDurationField, one_of
from django_sched.models.tags import TagsField, clean_tags, index_tags
from django_sched.rules.states import CatchUp, Overlap, State
from django_sched.rules.timing import ScheduleSpec

if TYPE_CHECKING:
    from django_sched.models import Declaration, Dependency
    from django_sched.models.run import RunQuerySet

_to_instant = InstantField().to_python

CALENDAR_FIELDS = frozenset({"calendar", "calendar_id", "on_closed_day"})
TIMING_FIELDS = (*ScheduleSpec._fields[:-1], "calendar", "on_closed_day")
"""The fields that `Task.timing` reads."""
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
        """Update, and keep the index of tags right. `bulk_update` calls this too."""
        if values.get("enabled") is True:
            values = RESUMED | values
        if "deadline" in values or values.get("enabled") is True:
            values = {"deadline_since": utcnow()} | values
        if "tags" not in values:
            return super().update(**values)
        with writing(self.db):
            ids = list(self.values_list("pk", flat=True))
            count = super().update(**values)
            index_tags(ids, self.db)
        return count

    def bulk_create(self, objs: Iterable["Task"], *args: Any, **kwargs: Any) -> list["Task"]:
        tasks, retags = list(objs), "tags" in (kwargs.get("update_fields") or ())
        with writing(self.db):
            super().bulk_create(tasks, *args, **kwargs)
            without_id = {task.name.strip(): task for task in tasks if not task.pk}  # as on MySQL
            for names in batched(without_id):
                stored = Task.objects.using(self.db).filter(name__in=names)
                for name, pk in stored.values_list("name", "pk"):
                    without_id[name].pk = pk
            index_tags([task.pk for task in tasks if retags or task.tags], self.db)
        return tasks


def default_overlap(schedule: str) -> str:
    return Overlap.QUEUE if schedules.is_after(schedule) else Overlap.SKIP


class Task(Readable):
    name = NameField(_("name"), max_length=200, unique=True)
    description = models.TextField(_("description"), blank=True)
    tags = TagsField(
        _("tags"),
        default=list,
        db_default=[],
        blank=True,
        help_text=_("Labels to find it by, separated by commas, such as tenant:42."),
    )
    action = models.CharField(
        _("action"),
        max_length=300,
        help_text=_("A function, such as shop.jobs.extract, or a command, such as manage:clearsessions."),
    )
    args = models.JSONField(
        _("arguments"), default=list, blank=True, help_text=_('A JSON list, such as ["eu", 10].')
    )
    kwargs = models.JSONField(
        _("keyword arguments"),
        default=dict,
        blank=True,
        help_text=_('A JSON object, such as {"region": "eu"}.'),
    )
    schedule = models.CharField(
        _("schedule"),
        max_length=limits.SCHEDULE_LENGTH,
        help_text=_("Cron (0 2 * * *), @daily, @every 10m, @at 2030-03-01 09:00, @after or @manual."),
    )
    timezone = models.CharField(
        _("time zone"), max_length=100, blank=True, help_text=_("Blank means the site's time zone.")
    )
    calendar = models.ForeignKey(
        "django_sched.Calendar",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="tasks",
        verbose_name=_("calendar"),
        help_text=_("The days on which it may run. Blank means every day."),
    )
    on_closed_day = models.CharField(
        _("on a closed day"),
        max_length=10,
        **one_of(schedules.OnClosedDay),
        default=schedules.OnClosedDay.SKIP.value,
        db_default=schedules.OnClosedDay.SKIP.value,
    )
    enabled = models.BooleanField(_("enabled"), default=True)
    once = models.BooleanField(
        _("once"), default=False, help_text=_("Try at each occurrence until one run completes, then stop.")
    )
    timeout = TextDurationField(
        _("timeout"), null=True, blank=True, help_text=_("Stop the job after this long, such as 90s or 20m.")
    )
    on_timeout = models.CharField(
        _("on timeout"),
        max_length=300,
        blank=True,
        help_text=_("A function to call after a timeout. It is given the run if it takes an argument."),
    )
    overlap = models.CharField(
        _("if an earlier run has not ended"),
        max_length=10,
        **one_of(Overlap),
        blank=True,
        help_text=_("By default the new run is skipped; for an @after task, one waits its turn."),
    )
    catch_up = models.CharField(
        _("occurrences missed while nothing was scheduling"),
        max_length=10,
        **one_of(CatchUp),
        default=CatchUp.LATEST.value,
    )
    catch_up_window = TextDurationField(
        _("catch up no further than"), null=True, blank=True, help_text=_("Such as 6h. Blank means any age.")
    )
    retries = models.PositiveIntegerField(
        _("retries"), default=0, validators=[MaxValueValidator(limits.RETRIES)]
    )
    retry_delay = TextDurationField(
        _("retry delay"),
        default=timedelta(seconds=10),
        help_text=_("The wait before the first retry. It doubles for each one after."),
    )
    priority = models.IntegerField(
        _("priority"), default=0, help_text=_("When workers are short, higher numbers start first.")
    )
    group = NameField(
        _("group"),
        max_length=100,
        blank=True,
        help_text=_("The GROUP_LIMITS and RATE_LIMITS settings can cap a group's runs."),
    )
    lock = NameField(
        _("lock"),
        max_length=limits.LOCK_LENGTH,
        blank=True,
        db_default="",
        default="",
        help_text=_("Runs with the same lock go one at a time. Braces name a parameter: shop:{shop_id}."),
    )
    jitter = TextDurationField(
        _("jitter"), null=True, blank=True, help_text=_("Delay each start by up to this long.")
    )
    starts_at = InstantField(_("starts at"), null=True, blank=True)
    ends_at = InstantField(_("ends at"), null=True, blank=True)
    executor = models.CharField(
        _("executor"),
        max_length=100,
        blank=True,
        help_text=_("An entry of the EXECUTORS setting. Blank means the scheduler's own workers."),
    )
    alert_emails = models.CharField(
        _("alert addresses"),
        max_length=1000,
        blank=True,
        help_text=_("Who is told of failures, separated by commas. Blank means the site's ADMINS."),
    )
    deadline = models.CharField(
        _("deadline"),
        max_length=50,
        blank=True,
        default="",
        db_default="",
        help_text=_("Alert if a run has not completed in time: 4h after it was due, or by 06:00."),
    )
    # The deadlines that had passed before it was set or changed, or the task was resumed, do not count.
    deadline_since = InstantField(default=utcnow, null=True, editable=False)
    restarted_at = InstantField(_("schedule counted from"), default=utcnow, editable=False)
    # How it was paused: see `editing.writer.pause`.
    paused_with = models.TextField(blank=True, default="", db_default="", editable=False)
    stays_paused = models.BooleanField(default=False, db_default=False, editable=False)

    if TYPE_CHECKING:  # for the type checkers that have no plugin for Django
        objects: ClassVar[TaskQuerySet]
        runs: "RunQuerySet"
        dependencies: "models.QuerySet[Dependency]"
        dependents: "models.QuerySet[Dependency]"
        declaration: "Declaration"
    else:
        objects = TaskQuerySet.as_manager()

    class Meta:
        verbose_name = _("task")
        verbose_name_plural = _("tasks")
        base_manager_name = "objects"
        permissions = [("run_task", "Can run task"), ("pause_task", "Can pause and resume task")]

    def __str__(self) -> str:
        return self.name

    def save(self, **kwargs: Any) -> None:
        """Save, with what follows from the change. The command that `post_save` adds commits with it."""
        using, fields = kwargs.get("using"), kwargs.get("update_fields")
        self.overlap = self.overlap or default_overlap(self.schedule)
        validation.localize_period(self)
        with writing(using):
            if stored := self.stored(using):
                for name in ("restarted_at", "deadline_since", *RESUMED):  # this instance may be stale
                    setattr(self, name, getattr(stored, name))
                also = self.follow_edit(stored, fields)
                if fields:
                    kwargs["update_fields"] = {*fields, *also}
            super().save(**kwargs)

    def follow_edit(self, stored: "Task", fields: Collection[str] | None) -> list[str]:
        """Set what follows from writing these fields (None for all) over `stored`. Returns the names."""
        saved = {*FIELDS, "calendar_id"} if fields is None else {*fields}
        before, timing = stored.timing_with(""), self.timing_with("")
        after = before._replace(
            **{name: getattr(timing, name) for name in ScheduleSpec._fields if name in saved}
        )
        values: dict[str, Any] = {}
        same_days = (self.calendar_id, self.on_closed_day) == (stored.calendar_id, stored.on_closed_day)
        if after.restarts(before) or not (same_days or saved.isdisjoint(CALENDAR_FIELDS)):
            values["restarted_at"] = utcnow()
        if is_resumed := after.enabled and not before.enabled:
            values |= RESUMED
        if is_resumed or ("deadline" in saved and self.deadline != stored.deadline):
            values["deadline_since"] = utcnow()
        # The default overlap is stored like any other, so one that nobody has changed follows the schedule.
        old, new = default_overlap(before.schedule), default_overlap(after.schedule)
        if self.overlap == stored.overlap == old != new and "overlap" not in (fields or ()):
            values["overlap"] = new
        for name, value in values.items():
            setattr(self, name, value)
        return list(values)

    def stored(self, using: str | None = None) -> "Task | None":
        """This task as the database has it now."""
        return next(iter(read(Task.objects.using(using).filter(pk=self.pk))), None) if self.pk else None

    def clean_fields(self, exclude: Any = None, *, fans_out: bool | None = None) -> None:
        """Check the values. Unlike `clean()`, this gives a form errors only for its own fields.

        Pass `fans_out` if the task is about to get other prerequisites than its stored ones.
        """
        validation.tidy(self)
        errors: dict[str, Any] = validation.type_problems(self, exclude or ())
        try:
            # `validation` checks these three with better messages, and the calendar without a query.
            super().clean_fields({"args", "kwargs", "calendar", *errors, *(exclude or ())})
        except ValidationError as error:
            errors |= error.update_error_dict({})
        errors |= validation.problems(self, {*errors, *(exclude or ())}, fans_out)
        if errors:
            raise ValidationError(errors)

    def validate_constraints(self, exclude: Any = None) -> None:
        """Also refuse what this database cannot store. `clean_fields` must work without a database."""
        if errors := self.storage_problems(StorageCheck(), FIELDS.keys() - set(exclude or ())):
            raise ValidationError(errors)
        super().validate_constraints(exclude)

    def validate_unique(self, exclude: Any = None) -> None:
        unstorable = self.storage_problems(StorageCheck(), ["name"])  # looking for it would fail
        super().validate_unique({*unstorable, *(exclude or ())})

    def storage_problems(self, check: StorageCheck, names: Iterable[str]) -> dict[str, Any]:
        """The cause for each of these fields that the database would refuse or change."""
        values = ((name, getattr(self, name)) for name in names)
        return {name: problem for name, value in values if value and (problem := check.problem(value))}

    @property
    def closed_days(self) -> str:
        """The text of its calendar's `ClosedDays`. Empty without a calendar."""
        return self.calendar.as_text(self.on_closed_day) if self.calendar else ""

    @property
    def timing(self) -> ScheduleSpec:
        return self.timing_with(self.closed_days)

    def timing_with(self, closed_days: str) -> ScheduleSpec:
        return ScheduleSpec(
            self.schedule,
            self.timezone or settings.TIME_ZONE,
            self.enabled,
            self.once,
            self.starts_at and _to_instant(self.starts_at),
            self.ends_at and _to_instant(self.ends_at),
            self.restarted_at,
            closed_days,
        )

    @property
    def for_each(self) -> "Task | None":
        """The prerequisite over whose result it fans out."""
        sources = Task.objects.filter(dependents__task=self.pk, dependents__for_each=True)
        return next(iter(read(sources)), None) if self.pk else None

    @property
    def next_run_at(self) -> datetime | None:
        return forecast([self])[self.pk].fires_at

    @property
    def state(self) -> str:
        latest = Task.objects.filter(pk=self.pk).values_list(self.runs.latest_outcome("state"), flat=True)
        return latest.first() or State.PENDING.value


@receiver(post_save, sender=Task)
def _index_tags(instance: Task, created: bool, update_fields: Any, using: str, **kwargs: Any) -> None:
    """A receiver, because `loaddata` does not call `save`."""
    if (instance.tags or not created) and (update_fields is None or "tags" in update_fields):
        index_tags([instance.pk], using)


FIELDS = {field.name: field for field in Task._meta.fields if field.editable and not field.primary_key}
"""The fields that people set."""
