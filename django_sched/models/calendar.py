from collections.abc import Callable, Iterator
from datetime import date
from functools import lru_cache
from itertools import islice
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext_lazy as _

from django_sched import schedules
from django_sched.models.command import notify
from django_sched.models.database import PrimaryQuerySet, read, utcnow, writing
from django_sched.models.fields import NameField, StorageCheck
from django_sched.models.task import TIMING_FIELDS, Task
from django_sched.schedules import ClosedDays, OnClosedDay, calendars, date_lists
from django_sched.text.user_input import quoted

DAY_FIELDS = ("weekdays", "country", "subdivision", "categories", "closed", "open")
FIELDS = ("name", *DAY_FIELDS)

_DATES_HELP = _(
    "On each line a date or a range, and its name if you like: 2027-12-24..2027-12-31 Winter break"
)


class Calendar(models.Model):
    """Which days are open for business."""

    name = NameField(_("name"), max_length=100, unique=True)
    weekdays = models.CharField(
        _("open weekdays"),
        max_length=100,
        blank=True,
        help_text=_("Such as sun-thu,sat. Blank means the country's working days, or else mon-fri."),
    )
    country = models.CharField(
        _("country or market"),
        max_length=100,
        blank=True,
        help_text=_("Its public holidays are closed. A code, such as DE or NYSE."),
    )
    subdivision = models.CharField(
        _("subdivision"), max_length=100, blank=True, help_text=_("A state or region of it, such as BY.")
    )
    categories = models.CharField(
        _("categories"),
        max_length=200,
        blank=True,
        default="",
        db_default="",
        help_text=_("More kinds of its holidays to close, such as bank."),
    )
    closed = models.TextField(_("also closed on"), blank=True, help_text=_DATES_HELP)
    open = models.TextField(_("open even on"), blank=True, help_text=_DATES_HELP)

    objects = PrimaryQuerySet["Calendar"].as_manager()

    class Meta:
        verbose_name = _("calendar")
        verbose_name_plural = _("calendars")
        base_manager_name = "objects"

    def __str__(self) -> str:
        return self.name

    def save(self, **kwargs: Any) -> None:
        """Save, and move its tasks. Raises `ValidationError` if one of them could no longer fire."""
        rows = Calendar.objects.using(kwargs.get("using"))
        with writing(kwargs.get("using")):
            before = rows.filter(pk=self.pk).first()
            super().save(**kwargs)
            after = rows.get(pk=self.pk)  # as stored, given `update_fields`
            if before and before.as_text() != after.as_text():
                after.closed_days()  # raises if it cannot be read
                notify(tasks=_check_tasks(before, after), using=rows.db)

    def clean(self) -> None:
        try:
            self._respell()
        except ValidationError:
            return  # `clean_fields` has reported it
        if before := Calendar.objects.filter(pk=self.pk).first():
            _check_tasks(before, self)

    def as_text(self, on_closed_day: str = OnClosedDay.SKIP) -> str:
        return closed_days_text(tuple(getattr(self, name) for name in DAY_FIELDS), on_closed_day)

    def closed_days(self, on_closed_day: str = OnClosedDay.SKIP) -> ClosedDays:
        """The calendar as a value, for a task with this policy. Errors are keyed by field."""
        errors: dict[str, ValidationError] = {}

        def field(name: str, reader: Callable[..., Any], *values: Any) -> Any:
            try:
                return reader(*values)
            except ValidationError as error:
                errors[getattr(error, "code", None) or name] = error

        weekdays = frozenset[int]()
        if self.weekdays not in ("", None):
            weekdays = field("weekdays", calendars.read_weekdays, self.weekdays)
        region = field("country", calendars.read_region, str(self.country or ""), str(self.subdivision or ""))
        categories = region and field("categories", calendars.read_categories, self.categories, region[0])
        closed = field("closed", date_lists.read_dates, self.closed)
        opened = field("open", date_lists.read_dates, self.open)
        if closed and opened and (both := closed & opened):
            errors["open"] = ValidationError(_("%s is listed as both closed and open.") % min(both))
        if errors:
            raise ValidationError(errors)
        if not (weekdays or region[0]):
            weekdays = calendars.MONDAY_TO_FRIDAY
        policy = OnClosedDay(on_closed_day).value
        return ClosedDays(weekdays, region[0], region[1], closed, opened, policy, categories)

    def warnings(self, today: date) -> list[str]:
        """How its coming year may differ from what its owner expects. Errors are for `clean_fields`."""
        try:
            return self.closed_days().warnings(today)
        except ValidationError:
            return []

    def clean_fields(self, exclude: Any = None) -> None:
        """Check the values, and write them in their usual spelling."""
        errors: dict[str, Any] = {}
        try:
            self._respell()
        except ValidationError as error:
            errors = {name: found for name, found in error.error_dict.items() if name not in (exclude or ())}
        self.name = str(self.name or "").strip()
        for name in {"name", "closed", "open"} - {*errors, *(exclude or ())}:
            if problem := StorageCheck().problem(str(getattr(self, name))):
                errors[name] = [ValidationError(problem)]
        try:
            super().clean_fields({*FIELDS[1:], *errors, *(exclude or ())})
        except ValidationError as error:
            errors |= error.error_dict
        if errors:
            raise ValidationError(errors)

    def _respell(self) -> None:
        for name in ("closed", "open"):
            if isinstance(typed := getattr(self, name), Iterator):  # it is read twice
                setattr(self, name, list(islice(typed, 2 * date_lists.MAX_DATES + 1)))
        value = self.closed_days()
        self.weekdays = calendars.format_weekdays(value.weekdays) if self.weekdays else ""
        self.country, self.subdivision = value.country, value.subdivision
        self.categories = ",".join(value.categories)
        self.closed = date_lists.format_lines(date_lists.read_lines(self.closed))
        self.open = date_lists.format_lines(date_lists.read_lines(self.open))


@lru_cache(maxsize=1_024)
def closed_days_text(columns: tuple[str, ...], on_closed_day: str) -> str:
    """The text of `ClosedDays` for a calendar's `DAY_FIELDS`. If they are invalid, parsing it says why."""
    policy = on_closed_day if on_closed_day in OnClosedDay.values else OnClosedDay.SKIP
    try:
        return str(Calendar(**dict(zip(DAY_FIELDS, columns, strict=True))).closed_days(policy))
    except ValidationError as error:
        return calendars.INVALID + " ".join(error.messages)


def with_old_calendar(tasks: models.QuerySet[Task]) -> list[int]:
    """The ids of those tasks whose cursors were computed from other days than their calendars now have."""
    tasks = tasks.filter(cursor__isnull=False).exclude(calendar=None, cursor__closed_days="").order_by()
    columns = ("calendar", "on_closed_day", "cursor__closed_days")
    copies = list(tasks.values_list(*columns).distinct())  # few, since many tasks share a calendar
    stored = Calendar.objects.in_bulk({pk for pk, _policy, _text in copies if pk})
    old = {
        (pk, policy, text)
        for pk, policy, text in copies
        if text != (stored[pk].as_text(policy) if pk in stored else "")
    }
    return [row[0] for row in tasks.values_list("pk", *columns) if row[1:] in old] if old else []


def _check_tasks(before: Calendar, after: Calendar) -> list[int]:
    """The ids of the calendar's tasks. Raises `ValidationError` if the edit would stop one for good."""
    tasks = read(before.tasks.order_by("pk").only("name", *TIMING_FIELDS))
    for task in tasks:
        try:
            schedules.parse(task.schedule, task.timezone, after.as_text(task.on_closed_day), task.starts_at)
        except ValidationError as error:
            if _has_times_left(task, before):
                message = _("Change the task %(name)s first. %(cause)s")
                values = {"name": quoted(task.name), "cause": error.messages[0]}
                raise ValidationError(message % values) from None
    return [task.pk for task in tasks]


def _has_times_left(task: Task, calendar: Calendar) -> bool:
    try:
        return bool(task.timing_with(calendar.as_text(task.on_closed_day)).parse().next_after(utcnow()))
    except ValidationError:  # it is invalid for another reason
        return False
