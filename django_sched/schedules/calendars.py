"""Business calendars: the days on which one is closed, and what that does to each kind of schedule."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from functools import cache, lru_cache
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import TextChoices
from django.utils.dates import WEEKDAYS
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_sched.schedules.cron import WEEKDAY, ranges
from django_sched.schedules.date_lists import read_dates
from django_sched.schedules.kinds import (
    DAY,
    HORIZON,
    At,
    Batch,
    Every,
    Pattern,
    Schedule,
    WallClock,
    seconds_of_day,
)
from django_sched.schedules.rule import RulePattern
from django_sched.schedules.zones import one_instant
from django_sched.text.user_input import quoted, tidy

MONDAY_TO_FRIDAY = frozenset({1, 2, 3, 4, 5})
RENAMED = {("FR", "ges"): "6AE"}
"""Subdivisions that `holidays` still accepts by their old codes, but then without their holidays."""
INVALID = "!"
"""In place of a calendar's text, this comes before the reason why it cannot be read."""
SOME_YEAR = 2026
DAYS_NAMED = 6


class OnClosedDay(TextChoices):
    SKIP = "skip", gettext_lazy("Do not run")
    NEXT = "next", gettext_lazy("Run on the next open day")
    PREVIOUS = "previous", gettext_lazy("Run on the previous open day")


@dataclass(frozen=True)
class ClosedDays:
    """A calendar's closed days, and what happens to an occurrence on one.

    `str()` gives the text that cursors store, such as "1,2,3,4,5;DE;BY;20271224,20271231;;next".
    """

    weekdays: frozenset[int]
    """The open ones, from 0, Sunday, to 6. Empty for the country's own working days."""
    country: str = ""
    """Or a market."""
    subdivision: str = ""
    closed: frozenset[date] = frozenset()
    open: frozenset[date] = frozenset()
    on_closed_day: str = OnClosedDay.SKIP.value
    categories: tuple[str, ...] = ()
    """The kinds of holiday that are closed besides the public ones."""

    def __str__(self) -> str:
        weekdays = ",".join(map(str, sorted(self.weekdays)))
        dates = (",".join(f"{day:%Y%m%d}" for day in sorted(days)) for days in (self.closed, self.open))
        return ";".join(
            [weekdays, self.country, self.subdivision, *dates, self.on_closed_day, *self.categories]
        )

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(text: str) -> "ClosedDays":
        """The value whose `str()` is this text."""
        if text.startswith(INVALID):
            raise ValidationError(_("Its calendar cannot be read: %s") % text.removeprefix(INVALID))
        try:
            weekdays, country, subdivision, closed, opened, policy, *categories = text.split(";")
            return ClosedDays(
                read_weekdays(weekdays) if weekdays else frozenset(),
                *read_region(country, subdivision),
                read_dates(closed),
                read_dates(opened),
                OnClosedDay(policy).value,
                read_categories(categories, country),
            )
        except ValueError:
            raise ValidationError(
                _("Its copy of the calendar is damaged. Save the calendar again.")
            ) from None

    def is_open(self, day: date) -> bool:
        if day in self.open:
            return True
        if day in self.closed:
            return False
        if not self.weekdays:
            return bool(self._holidays(day.year).is_working_day(day))
        return day.isoweekday() % 7 in self.weekdays and not self.holiday(day)

    def holiday(self, day: date) -> str | None:
        """The name of the holiday on this day, if there is one."""
        return self._holidays(day.year).get(day) if self.country else None

    def is_working_weekend(self, day: date) -> bool:
        """Whether the country works on this day of its weekend, and the calendar follows it in that."""
        return not self.weekdays and day in self._holidays(day.year).weekend_workdays

    def _holidays(self, year: int) -> Any:
        return _holidays(self.country, self.subdivision, self.categories, year)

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

    def warnings(self, today: date) -> list[str]:
        """How the year from today on may differ from what the calendar's owner expects."""
        if not self.country:
            return []
        coming = [today + number * DAY for number in range(366)]
        found = [
            _("The holidays package has no holidays of %(country)s for %(year)d. Upgrade it, or list them.")
            % {"country": self.country, "year": year}
            for year in range(today.year, coming[-1].year + 1)
            if not self._holidays(year)
        ]
        if not self.subdivision and (days := self._regional_holidays(coming)):
            message = _("Without a subdivision it is open on holidays of parts of %(country)s: %(days)s.")
            found.append(message % {"country": self.country, "days": _listed(days)})
        if self.weekdays == MONDAY_TO_FRIDAY:
            own = replace(self, weekdays=frozenset())
            if days := [str(day) for day in coming if own.is_open(day) != self.is_open(day)]:
                message = _(
                    "Its weekdays differ from those of %(country)s on %(days)s. Blank ones follow it."
                )
                found.append(message % {"country": self.country, "days": _listed(days)})
        return found

    def _regional_holidays(self, days: list[date]) -> list[str]:
        """The open days that are holidays in subdivisions, the most widely kept first."""
        if (known := self._holidays(days[0].year)).subdiv:  # a market that is one part of a larger one
            return []
        parts = [replace(self, subdivision=part) for part in known.subdivisions]
        open_days = [day for day in days if self.is_open(day) and day not in self.open]
        kept = Counter((day, name) for day in open_days for part in parts if (name := part.holiday(day)))
        return [f"{day} ({name})" for (day, name), _count in kept.most_common()]


def _listed(days: list[str]) -> str:
    more = [_("and %d more") % (len(days) - DAYS_NAMED)] if len(days) > DAYS_NAMED else []
    return ", ".join(days[:DAYS_NAMED] + more)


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


def format_weekdays(weekdays: Iterable[int]) -> str:
    """Text that `read_weekdays` reads back, such as "mon-wed,fri"."""
    return ",".join(ranges((day or 7 for day in weekdays), lambda day: WEEKDAY.names[day % 7][:3]))


@lru_cache(maxsize=256)
def read_region(country: str, subdivision: str) -> tuple[str, str]:
    """The codes by which the `holidays` package knows a country or market, and one of its subdivisions."""
    country, subdivision = tidy(country), tidy(subdivision)
    if not country:
        if subdivision:
            raise ValidationError(_("A subdivision needs a country."), code="subdivision")
        return "", ""
    if not (code := _codes(_holidays_package()).get(country.lower().replace(" ", ""))):
        message = _(
            '%s is not a country or market with known holidays. Use an ISO code, such as "DE", or "NYSE".'
        )
        raise ValidationError(message % quoted(country), code="country")
    known = _holidays(code, "", (), SOME_YEAR)
    names = {**known.subdivisions_aliases, **{each: each for each in known.subdivisions}, "": ""}
    parts = {name.lower(): part for name, part in names.items()}
    key = subdivision.lower().removeprefix(f"{code.lower()}-")
    if (part := parts.get(key, RENAMED.get((code, key)))) is not None:
        return code, part
    with suppress(NotImplementedError):  # a code that is no longer listed works while it has holidays
        if _holidays(code, subdivision, (), SOME_YEAR).keys() != known.keys():
            return code, subdivision
    message = _("%(country)s has no subdivision %(name)s. It has: %(known)s.")
    values = {
        "country": code,
        "name": quoted(subdivision),
        "known": ", ".join(known.subdivisions) or _("none"),
    }
    raise ValidationError(message % values, code="subdivision")


def read_categories(typed: Any, country: str) -> tuple[str, ...]:
    """Reads "bank, school" or a list of names. `country` is a code from `read_region`."""
    items = typed if isinstance(typed, list | tuple | set | frozenset) else [typed or ""]
    words = (tidy(word).lower() for item in items for word in re.split("[,;]", str(item)))
    if not (names := sorted({re.sub("[ -]", "_", word) for word in words if word})):
        return ()
    if not country:
        raise ValidationError(_("Categories need a country."))
    known = _holidays(country, "", (), SOME_YEAR).supported_categories
    if unknown := [name for name in names if name not in known]:
        message = _("%(country)s has no category %(name)s. It has: %(known)s.")
        values = {"country": country, "name": quoted(unknown[0]), "known": ", ".join(sorted(known))}
        raise ValidationError(message % values)
    return tuple(names)


@cache
def _codes(package: Any) -> dict[str, str]:
    """The code to store for each name in lower case. A market keeps the code that was typed."""
    codes: dict[str, str] = {}
    for name, *aliases in package.registry.FINANCIAL.values():
        codes |= {name.lower(): aliases[0], **{alias.lower(): alias for alias in aliases}}
    for names in package.registry.COUNTRIES.values():
        codes |= {name.lower(): names[1] for name in names}
    return codes


@lru_cache(maxsize=4_096)
def _holidays(country: str, subdivision: str, categories: tuple[str, ...], year: int) -> Any:
    # Asked for "bank" alone, the package would leave out the public holidays, such as Christmas Day.
    return _holidays_package().country_holidays(
        country, subdivision or None, year, expand=False, categories=("public", *categories)
    )


def _holidays_package() -> Any:
    try:
        import holidays  # optional, and slow to load
    except ImportError:
        message = _('Public holidays need another package: pip install "django-runscheduler[holidays]".')
        raise ValidationError(message, code="country") from None
    return holidays


def on_open_days(schedule: Schedule, closed_days: ClosedDays) -> Schedule:
    """The schedule with its occurrences on closed days dropped or moved."""
    if isinstance(schedule, WallClock):
        return replace(schedule, pattern=OpenDaysPattern(schedule.pattern, closed_days))
    if isinstance(schedule, At):
        wall = schedule.instant.astimezone(schedule.zone)
        if not (day := closed_days.moved(wall.date())):
            return AtClosedDay(schedule.text, schedule.zone, schedule.instant)
        if day != wall.date():
            return replace(schedule, instant=one_instant(datetime.combine(day, wall.time()), schedule.zone))
    elif isinstance(schedule, Every):
        if closed_days.on_closed_day != OnClosedDay.SKIP:
            message = _("An interval can skip closed days, but not move. To move runs, use cron or a rule.")
            raise ValidationError(message, code="on_closed_day")
        return EveryOnOpenDays(schedule.text, schedule.zone, schedule.step, closed_days)
    elif schedule.kind == "after":
        message = _("An @after task runs whenever its prerequisites do. Give the calendar to them instead.")
        raise ValidationError(message, code="calendar")
    return schedule


class AtClosedDay(At):
    """A single time that is skipped."""

    def ever_fires(self) -> bool:
        return False

    def _next(self, t: datetime) -> None:
        return None

    def _latest(self, t: datetime, anchor: datetime | None) -> None:
        return None


class OpenDaysPattern(Pattern):
    def __init__(self, pattern: Pattern, closed_days: ClosedDays) -> None:
        if isinstance(pattern, RulePattern) and closed_days.on_closed_day == OnClosedDay.SKIP:
            pattern = RulePattern(pattern.rule, counted=closed_days.is_open)
        self.pattern, self.closed_days = pattern, closed_days
        self.follows_clock_changes = pattern.follows_clock_changes
        if pattern.first_day != date.min:
            self.first_day = min(pattern.first_day, closed_days.moved(pattern.first_day) or date.max)
        if pattern.last_day != date.max:
            self.last_day = max(pattern.last_day, closed_days.moved(pattern.last_day) or date.min)

    def describe(self) -> str:
        return f"{self.pattern.describe()}, {self.closed_days.describe()}"

    def times_on(self, day: date) -> Sequence[int]:
        times = self.pattern.times_on(day)
        if self.closed_days.on_closed_day == OnClosedDay.SKIP:
            return times if times and self.closed_days.is_open(day) else ()
        if not self.closed_days.is_open(day):
            return ()
        for closed in self._moved_to(day):
            if (moved := self.pattern.times_on(closed)) and moved is not times:
                times = sorted({*times, *moved})
        return times

    def occurrences_at(self, wall: datetime) -> list[Any]:
        return [
            occurrence
            for day in (wall.date(), *self._moved_to(wall.date()))
            if seconds_of_day(wall) in self.pattern.times_on(day)
            for occurrence in self.pattern.occurrences_at(datetime.combine(day, wall.time()))
        ]

    def time_of(self, occurrence: Any) -> datetime | None:
        if (wall := self.pattern.time_of(occurrence)) and (day := self.closed_days.moved(wall.date())):
            return datetime.combine(day, wall.time())
        return None

    def _moved_to(self, day: date) -> Iterator[date]:
        """The closed days just before or just after this open day, whose occurrences it takes."""
        if self.closed_days.on_closed_day != OnClosedDay.SKIP:
            step = -DAY if self.closed_days.on_closed_day == OnClosedDay.NEXT else DAY
            while not self.closed_days.is_open(day := day + step):
                yield day


@dataclass(frozen=True)
class EveryOnOpenDays(Every):
    """An interval that keeps counting on closed days, and does not fire on them."""

    closed_days: ClosedDays

    def describe(self) -> str:
        return f"{super().describe()}, {self.closed_days.describe()}"

    def _next(self, t: datetime) -> datetime | None:
        at = t + self.step
        while not self.closed_days.is_open(day := at.astimezone(self.zone).date()):
            if at - t > HORIZON:
                return None
            at += max(self._steps_to(day + DAY, at), 1) * self.step
        return at

    def _latest(self, t: datetime, anchor: datetime | None) -> datetime | None:
        if not (last := super()._latest(t, anchor)):
            return None
        return self._last_between(last - (HORIZON // self.step + 1) * self.step, last)

    def _batches_back(self, start: datetime, end: datetime) -> Iterator[Batch]:
        """One batch for each open day."""
        stop = (end - start) // self.step + 1
        while stop > 1:
            day = (start + (stop - 1) * self.step).astimezone(self.zone).date()
            first = min(max(self._steps_to(day, start), 1), stop - 1)
            if self.closed_days.is_open(day):
                yield start, range(first, stop)
            stop = first

    def _steps_to(self, day: date, origin: datetime) -> int:
        """How many steps from `origin` it takes to reach or pass the start of this day."""
        return -((origin - one_instant(datetime.combine(day, time()), self.zone)) // self.step)
