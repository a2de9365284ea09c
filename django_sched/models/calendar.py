from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import cache
from itertools import islice
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext_lazy as _

from django_sched.models import locks
from django_sched.models.command import notify
from django_sched.models.database import PrimaryQuerySet, batched, read, utcnow, writing
from django_sched.models.fields import NameField, StorageCheck
from django_sched.models.task import Task
from django_sched.rules.timing import ScheduleSpec
from django_sched.schedules import ClosedDays, OnClosedDay, calendars, date_lists
from django_sched.text.user_input import quoted

FIELDS = ("name", "weekdays", "country", "subdivision", "categories", "closed", "open")

_DATES_HELP = _(
    "On each line a date or a range, and its name if you like: 2027-12-24..2027-12-31 Winter break"
)


class CalendarQuerySet(PrimaryQuerySet["Calendar"]):
    def update(self, **values: Any) -> int:
        """Update, and move the calendars' tasks. `bulk_update` calls this too."""
        with writing(self.db):
            ids = list(self.values_list("pk", flat=True))
            count = super().update(**values)
            for calendar in Calendar.objects.using(self.db).filter(pk__in=ids).order_by("pk"):
                calendar.move_tasks()
        return count

    def bulk_create(self, objs: Iterable["Calendar"], *args: Any, **kwargs: Any) -> list["Calendar"]:
        """With `update_conflicts` this edits calendars, so their tasks move."""
        with writing(self.db):
            made = super().bulk_create(objs, *args, **kwargs)
            for calendar in Calendar.objects.using(self.db).order_by("pk"):
                calendar.move_tasks()
        return made


class Calendar(models.Model):
    """Which days are open for business. Each of its tasks holds a copy, in `Task.closures`."""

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

    objects = CalendarQuerySet.as_manager()

    class Meta:
        verbose_name = _("calendar")
        verbose_name_plural = _("calendars")
        base_manager_name = "objects"

    def __str__(self) -> str:
        return self.name

    def save(self, **kwargs: Any) -> None:
        """Save, and move its tasks. Raises `ValidationError` if one of them could no longer fire."""
        using = kwargs.get("using")
        with writing(using):
            super().save(**kwargs)  # waits for those who are giving this calendar to a task
            Calendar.objects.using(using).get(pk=self.pk).move_tasks()  # as stored, given `update_fields`

    def move_tasks(self) -> None:
        """Give its tasks the days that it now has. Call it in the transaction that wrote them."""
        tasks = Task.objects.using(self._state.db)
        for text, ids in self._outdated(locks.for_update(tasks)).items():
            for batch in batched(ids):
                tasks.filter(pk__in=batch).update(closures=text)
            notify(tasks=ids, using=tasks.db)

    def clean(self) -> None:
        try:
            self.closures()
        except ValidationError:
            return  # `clean_fields` has reported it
        if self.pk:
            self._outdated(Task.objects.all())

    def _outdated(self, tasks: models.QuerySet[Task]) -> dict[str, list[int]]:
        """The ids of this calendar's tasks whose copy differs from it, by the text that they should have."""
        text_for = cache(lambda policy: str(self.closures(policy)))
        outdated = defaultdict(list)
        own = tasks.filter(calendar=self, on_closed_day__in=OnClosedDay.values).order_by("pk")
        for task in read(own.only("name", "on_closed_day", *ScheduleSpec._fields)):
            if (text := text_for(task.on_closed_day)) != task.closures and _can_take(task, text):
                outdated[text].append(task.pk)
        return outdated

    def closures(self, on_closed_day: str = OnClosedDay.SKIP) -> ClosedDays:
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
            return self.closures().warnings(today)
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
        value = self.closures()
        self.weekdays = calendars.format_weekdays(value.weekdays) if self.weekdays else ""
        self.country, self.subdivision = value.country, value.subdivision
        self.categories = ",".join(value.categories)
        self.closed = date_lists.format_lines(date_lists.read_lines(self.closed))
        self.open = date_lists.format_lines(date_lists.read_lines(self.open))


def _can_take(task: Task, text: str) -> bool:
    """Whether to give a task these closures. Raises `ValidationError` if they would stop it for good.

    A task whose last time has passed keeps its old ones if the new ones would make it invalid.
    """
    try:
        task.timing._replace(closures=text).parse()
    except ValidationError as error:
        try:
            has_times_left = task.timing.parse().next_after(utcnow())
        except ValidationError:
            return True  # it is invalid for another reason, and should follow the calendar once mended
        if has_times_left:
            message = _("Change the task %(name)s first. %(cause)s")
            raise ValidationError(message % {"name": quoted(task.name), "cause": error.messages[0]}) from None
        return False
    return True
