"""The days on which a business calendar is closed."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import TextChoices
from django.utils.dateparse import parse_date
from django.utils.dates import WEEKDAYS
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_sched.schedules.fields import WEEKDAY, ranges
from django_sched.schedules.kinds import DAY, HORIZON
from django_sched.text.user_input import quoted, tidy

MAX_DATES = 1_000
"""In each of a calendar's two lists. Every task of the calendar stores a copy of them."""


class OnClosedDay(TextChoices):
    SKIP = "skip", gettext_lazy("Do not run")
    NEXT = "next", gettext_lazy("Run on the next open day")
    PREVIOUS = "previous", gettext_lazy("Run on the previous open day")


@dataclass(frozen=True)
class Closures:
    """A calendar's closed days, and what happens to an occurrence on one.

    `str()` gives the text that tasks store, such as "1,2,3,4,5;DE;BY;20271224,20271231;;next".
    """

    weekdays: frozenset[int]
    """The open ones, from 0, Sunday, to 6."""
    country: str = ""
    subdivision: str = ""
    closed: frozenset[date] = frozenset()
    open: frozenset[date] = frozenset()
    on_closed_day: str = OnClosedDay.SKIP.value

    def __str__(self) -> str:
        weekdays = ",".join(map(str, sorted(self.weekdays)))
        dates = (",".join(f"{day:%Y%m%d}" for day in sorted(days)) for days in (self.closed, self.open))
        return ";".join([weekdays, self.country, self.subdivision, *dates, self.on_closed_day])

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(text: str) -> "Closures":
        """The value whose `str()` is this text."""
        try:
            weekdays, country, subdivision, closed, opened, policy = text.split(";")
            return Closures(
                read_weekdays(weekdays),
                *read_region(country, subdivision),
                read_dates(closed),
                read_dates(opened),
                OnClosedDay(policy).value,
            )
        except ValueError:
            raise ValidationError(
                _("Its copy of the calendar is damaged. Save the calendar again.")
            ) from None

    def is_open(self, day: date) -> bool:
        if day in self.open:
            return True
        return day.isoweekday() % 7 in self.weekdays and day not in self.closed and not self.holiday(day)

    def holiday(self, day: date) -> str | None:
        """The name of the public holiday on this day, if there is one."""
        return _holidays(self.country, self.subdivision, day.year).get(day) if self.country else None

    def why_closed(self, day: date) -> str | None:
        """A few words for a closed day, and None for an open one."""
        if self.is_open(day):
            return None
        return self.holiday(day) or (
            _("Listed as closed") if day in self.closed else str(WEEKDAYS[day.weekday()])
        )

    def moved(self, day: date) -> date | None:
        """The day on which an occurrence that is due on `day` runs, if it does."""
        direction = {"skip": 0, "next": 1, "previous": -1}[self.on_closed_day]
        days = (day + direction * distance * DAY for distance in range(HORIZON.days if direction else 1))
        return next(filter(self.is_open, days), None)

    def describe(self) -> str:
        return {
            "skip": _("except on closed days"),
            "next": _("or on the next open day if that day is closed"),
            "previous": _("or on the previous open day if that day is closed"),
        }[self.on_closed_day]


def read_weekdays(typed: str | Iterable[str]) -> frozenset[int]:
    """Reads "mon-fri", "sat, sun" or a list of names."""
    if not isinstance(typed, str | list | tuple | set | frozenset) or any(type(day) is int for day in typed):
        # Python counts weekdays from Monday and cron from Sunday, so a bare number could be either.
        raise ValidationError(_('Name the open weekdays, such as "mon-fri" or "mon,wed,sat".'))
    text = tidy(typed if isinstance(typed, str) else ",".join(map(str, typed))).lower()
    terms = re.findall(r"[^\s,;]+", re.sub(r" ?(?:-|\.\.|\bto\b) ?", "-", text))
    if not terms:
        raise ValidationError(_("At least one weekday must be open."))
    values = WEEKDAY.read(",".join(terms))
    if values.counted:
        raise ValidationError(_("An open weekday is open in every week of the month."))
    return values.numbers


def read_dates(typed: str | date | Iterable[str | date] | None) -> frozenset[date]:
    """Reads dates and ranges ("2027-12-24..2027-12-31"), from a list or from text with one on each line."""
    items = typed if isinstance(typed, Iterable) and not isinstance(typed, str) else [typed or ""]
    days: set[date] = set()
    for item in items:
        if isinstance(item, datetime):
            raise ValidationError(_("%s has a time of day. Give only the date.") % quoted(item))
        for term in re.findall(r"[^\s,;\"']+", re.sub(r" ?\.{2,3} ?| to | - ", "..", tidy(str(item)))):
            start, _dots, end = term.partition("..")
            first, last = _read_date(start), _read_date(end if ".." in term else start)
            if last < first:
                raise ValidationError(_("The range %s runs backwards.") % quoted(term))
            days.update(first + number * DAY for number in range(min((last - first).days, MAX_DATES) + 1))
            if len(days) > MAX_DATES:
                raise ValidationError(_("A list can have at most %d days.") % MAX_DATES)
    return frozenset(days)


def format_weekdays(weekdays: Iterable[int]) -> str:
    """Text that `read_weekdays` reads back, such as "mon-wed,fri"."""
    return ",".join(ranges((day or 7 for day in weekdays), lambda day: WEEKDAY.names[day % 7][:3]))


def format_dates(days: Iterable[date]) -> str:
    """Text that `read_dates` reads back, with a date or a range on each line."""
    return "\n".join(
        ranges(map(date.toordinal, days), lambda day: str(date.fromordinal(day)), "%(first)s..%(last)s")
    )


def _read_date(text: str) -> date:
    with suppress(ValueError):
        if "W" not in text and (day := parse_date(re.sub("[/.]", "-", text))) and 1900 <= day.year < 9000:
            return day
    raise ValidationError(_('%s is not a date. Write the year first, as in "2027-12-24".') % quoted(text))


@lru_cache(maxsize=256)
def read_region(country: str, subdivision: str) -> tuple[str, str]:
    """The codes by which the `holidays` package knows a country and one of its subdivisions."""
    country, subdivision = tidy(country), tidy(subdivision)
    if not country:
        if subdivision:
            raise ValidationError(_("A subdivision needs a country."), code="subdivision")
        return "", ""
    key = country.upper() if len(country) <= 3 else country.title().replace(" ", "")
    try:
        known = _holidays_package().country_holidays(key)
        code: str = known.country
    except (NotImplementedError, AttributeError):  # it also knows stock exchanges, which have no country
        message = _('%s is not a country with known holidays. Use its ISO code, such as "US" or "DE".')
        raise ValidationError(message % quoted(country), code="country") from None
    names = {**known.subdivisions_aliases, **{each: each for each in known.subdivisions}, "": ""}
    parts = {name.lower(): part for name, part in names.items()}
    if (part := parts.get(subdivision.lower().removeprefix(f"{code.lower()}-"))) is None:
        message = _("%(country)s has no subdivision %(name)s. It has: %(known)s.")
        values = {
            "country": code,
            "name": quoted(subdivision),
            "known": ", ".join(known.subdivisions) or _("none"),
        }
        raise ValidationError(message % values, code="subdivision")
    return code, part


@lru_cache(maxsize=4_096)
def _holidays(country: str, subdivision: str, year: int) -> Mapping[date, str]:
    return dict(_holidays_package().country_holidays(country, subdiv=subdivision or None, years=year))


def _holidays_package() -> Any:
    try:
        import holidays  # optional, and slow to load
    except ImportError:
        message = _('Public holidays need another package: pip install "django-runscheduler[holidays]".')
        raise ValidationError(message, code="country") from None
    return holidays
