"""Adds and replaces business calendars."""

from collections.abc import Collection, Iterable
from datetime import date
from typing import Any

from django_sched.models import Calendar, locks
from django_sched.models.database import upsert, writing


def add_calendar(
    name: str,
    *,
    country: str | None = None,
    subdivision: str | None = None,
    categories: str | Collection[str] = (),
    weekdays: str | Iterable[str] | None = None,
    closed: str | Iterable[date | str] = (),
    open: str | Iterable[date | str] = (),
) -> Calendar:
    """Validate and store a calendar. One with this name is replaced, and its tasks move at once."""
    values: dict[str, Any] = {"categories": categories, "weekdays": weekdays, "closed": closed, "open": open}
    calendar = Calendar(name=name, country=country or "", subdivision=subdivision or "", **values)
    calendar.clean_fields()
    with writing():
        # The upsert makes callers with one name take turns, whether or not the calendar exists yet.
        upsert(Calendar.objects.all(), [Calendar(name=calendar.name)], "name", ["name"])
        calendar.pk = locks.for_update(Calendar.objects.all()).get(name=calendar.name).pk
        calendar.save()
    return calendar
