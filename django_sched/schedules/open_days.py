"""Applies a business calendar to each kind of schedule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from functools import lru_cache
from typing import Any

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched.schedules.closures import Closures, OnClosedDay
from django_sched.schedules.kinds import DAY, HORIZON, At, Every, Schedule
from django_sched.schedules.rule import RulePattern
from django_sched.schedules.wall_clock import Pattern, WallClock, seconds_of_day
from django_sched.schedules.zones import one_instant


def on_open_days(schedule: Schedule, closures: Closures) -> Schedule:
    """The schedule with its occurrences on closed days dropped or moved."""
    if isinstance(schedule, WallClock):
        schedule = replace(schedule, pattern=_open_days_pattern(schedule.pattern, closures))
        if not schedule.ever_fires():
            raise _never_fires()
    elif isinstance(schedule, At):
        wall = schedule.instant.astimezone(schedule.zone)
        if not (day := closures.moved(wall.date())):
            raise _never_fires()
        if day != wall.date():
            return replace(schedule, instant=one_instant(datetime.combine(day, wall.time()), schedule.zone))
    elif isinstance(schedule, Every):
        if closures.on_closed_day != OnClosedDay.SKIP:
            message = _("An interval can skip closed days, but not move. To move runs, use cron or a rule.")
            raise ValidationError(message, code="on_closed_day")
        return EveryOnOpenDays(schedule.text, schedule.zone, schedule.step, closures)
    elif schedule.kind == "after":
        message = _("An @after task runs whenever its prerequisites do. Give the calendar to them instead.")
        raise ValidationError(message, code="calendar")
    return schedule


def _never_fires() -> ValidationError:
    message = _("This never fires: the calendar is closed on all of its days.")
    return ValidationError(message, code="calendar")


class OpenDaysPattern(Pattern):
    def __init__(self, pattern: Pattern, closures: Closures) -> None:
        if isinstance(pattern, RulePattern) and closures.on_closed_day == OnClosedDay.SKIP:
            pattern = RulePattern(pattern.rule, counted=closures.is_open)
        self.pattern, self.closures = pattern, closures
        self.follows_clock_changes = pattern.follows_clock_changes
        if pattern.first_day != date.min:
            self.first_day = min(pattern.first_day, closures.moved(pattern.first_day) or date.max)
        if pattern.last_day != date.max:
            self.last_day = max(pattern.last_day, closures.moved(pattern.last_day) or date.min)

    def describe(self) -> str:
        return f"{self.pattern.describe()}, {self.closures.describe()}"

    def times_on(self, day: date) -> Sequence[int]:
        times = self.pattern.times_on(day)
        if self.closures.on_closed_day == OnClosedDay.SKIP:
            return times if times and self.closures.is_open(day) else ()
        if not self.closures.is_open(day):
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
        if (wall := self.pattern.time_of(occurrence)) and (day := self.closures.moved(wall.date())):
            return datetime.combine(day, wall.time())
        return None

    def _moved_to(self, day: date) -> Iterator[date]:
        """The closed days just before or just after this open day, whose occurrences it takes."""
        if self.closures.on_closed_day != OnClosedDay.SKIP:
            step = -DAY if self.closures.on_closed_day == OnClosedDay.NEXT else DAY
            while not self.closures.is_open(day := day + step):
                yield day


_open_days_pattern = lru_cache(maxsize=16_384)(OpenDaysPattern)


@dataclass(frozen=True)
class EveryOnOpenDays(Every):
    """An interval that keeps counting on closed days, and does not fire on them."""

    closures: Closures

    def describe(self) -> str:
        return f"{super().describe()}, {self.closures.describe()}"

    def _next(self, t: datetime) -> datetime | None:
        at = t + self.step
        while not self.closures.is_open(day := at.astimezone(self.zone).date()):
            if at - t > HORIZON:
                return None
            at += max(self._steps_to(day + DAY, at), 1) * self.step
        return at

    def _latest(self, t: datetime, anchor: datetime | None) -> datetime | None:
        if not (last := super()._latest(t, anchor)):
            return None
        first = last - (HORIZON // self.step + 1) * self.step
        return next((first + steps[-1] * self.step for steps in self._steps_back(first, last) if steps), None)

    def _between(self, first: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        count = 0
        newest: list[datetime] = []
        for steps in self._steps_back(first, until):
            count += len(steps)
            newest += (first + number * self.step for number in steps[::-1][: keep - len(newest)])
        return count, newest[::-1]

    def _steps_back(self, first: datetime, until: datetime) -> Iterator[range]:
        """For each open day, the last first, how many steps after `first` its occurrences are."""
        end = (until - first) // self.step + 1
        while end > 1:
            day = (first + (end - 1) * self.step).astimezone(self.zone).date()
            start = min(max(self._steps_to(day, first), 1), end - 1)
            if self.closures.is_open(day):
                yield range(start, end)
            end = start

    def _steps_to(self, day: date, origin: datetime) -> int:
        """How many steps from `origin` it takes to reach or pass the start of this day."""
        return -((origin - one_instant(datetime.combine(day, time()), self.zone)) // self.step)
