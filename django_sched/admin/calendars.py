"""The admin of calendars. A calendar's page shows its year."""

import calendar as gregorian
from datetime import date
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.utils.dates import WEEKDAYS_ABBR
from django.utils.formats import get_format
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_sched.admin.base import atomic_post
from django_sched.admin.editable import EditableAdmin, VersionedForm
from django_sched.admin.fields import NameField, TextField
from django_sched.models import Calendar, Task
from django_sched.models.calendar import FIELDS
from django_sched.models.database import utcnow
from django_sched.schedules import date_lists
from django_sched.templatetags.display import local

YEARS = range(1901, 8999)


class CalendarForm(VersionedForm):
    class Meta:
        field_classes = {"name": NameField, "closed": TextField, "open": TextField}
        widgets = {name: forms.Textarea({"rows": 3, "class": "sched-code"}) for name in ("closed", "open")}


class CalendarAdmin(EditableAdmin):
    form = CalendarForm
    fields = FIELDS
    change_form_template = "django_sched/admin/calendar_form.html"
    list_display = ["name", "weekdays", "country", "subdivision", "used_by"]
    search_fields = ["name"]
    ordering = ["name"]

    @admin.display(description=gettext_lazy("tasks"))
    def used_by(self, calendar: Calendar) -> int:
        return calendar.tasks.count()

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        with self.reporting_moves(request, Task.objects.filter(calendar=obj.pk or 0)):
            super().save_model(request, obj, form, change)
        if "_continue" not in request.POST:  # the calendar's own page shows them
            for warning in obj.warnings(local(utcnow()).date()):
                self.message_user(request, warning, messages.WARNING)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return atomic_post(super().delete_view)(request, *args, **kwargs)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if (edited := kwargs.get("obj")) and (stored := self.get_object(request, edited.pk)):
            today = local(utcnow()).date()
            year = next((each for each in YEARS if str(each) == request.GET.get("year")), today.year)
            context |= {"year": year, "task_count": stored.tasks.count(), "warnings": stored.warnings(today)}
            context["tasks_url"] = self.get_links(request).list_url(Task, calendar=stored.pk)
            try:
                context |= year_of(stored, year, today)
            except ValidationError as error:
                context["problem"] = " ".join(error.messages)
        return super().render_change_form(request, context, *args, **kwargs)


def year_of(calendar: Calendar, year: int, today: date) -> dict[str, Any]:
    """The months to draw, and the days that differ from the usual week."""
    closed_days = calendar.closed_days()
    lines = date_lists.read_lines(calendar.closed) + date_lists.read_lines(calendar.open)
    names = {day: line.name for line in lines for day in line.days}
    layout = gregorian.Calendar((int(get_format("FIRST_DAY_OF_WEEK")) - 1) % 7)  # Django counts from Sunday

    def describe(day: date) -> dict[str, Any]:
        why = closed_days.why_closed(day)
        if why:
            kind = "holiday" if closed_days.holiday(day) or day in closed_days.closed else "closed"
        else:
            kind = "opened" if day in closed_days.open or closed_days.is_working_weekend(day) else "open"
        return {
            "date": day,
            "kind": kind,
            "why": names.get(day) or why or _("Open"),
            "is_today": day == today,
        }

    months = [
        [describe(day) if day.month == month else None for day in layout.itermonthdates(year, month)]
        for month in range(1, 13)
    ]
    days = [day for month in months for day in month if day]
    return {
        "months": [(date(year, number, 1), month) for number, month in enumerate(months, 1)],
        "weekdays": [WEEKDAYS_ABBR[day] for day in layout.iterweekdays()],
        "exceptions": [day for day in days if day["kind"] in ("holiday", "opened")],
        "open_days": sum(day["kind"] in ("open", "opened") for day in days),
    }
