"""Cron: cronsim says which wall-clock times match, and the zone is applied here.

Given an aware time in a repeated hour, cronsim itself can answer with an instant in the past.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import MAXYEAR, UTC, date, datetime, time, timedelta
from functools import lru_cache
from itertools import takewhile

from cronsim import CronSim

from django_sched.schedules.kinds import Schedule
from django_sched.schedules.wording import describe_cron
from django_sched.schedules.zones import every_instant, one_instant

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
# The rarest day, 29 February on a given weekday, comes at least every 40 years.
HORIZON_YEARS = 50
# No zone changes its offset and changes it back within this time.
STRIDE = timedelta(days=3)
# Up to here, an instant can be shown in any zone.
END_OF_TIME = datetime.max.replace(tzinfo=UTC) - DAY

# Fire times as an origin and the minutes after it.
Batch = tuple[datetime, Sequence[int]]


class Pattern:
    """The naive times that five numeric fields match."""

    def __init__(self, line: str) -> None:
        self.fields = CronSim(line, datetime.min)
        self.follows_wall_clock = any(part.startswith("*") for part in line.split()[:2])
        hours, minutes = sorted(self.fields.hours), sorted(self.fields.minutes)
        self.minutes_of_day = array("H", [hour * 60 + minute for hour in hours for minute in minutes])

    def matches(self, day: date) -> bool:
        return day.month in self.fields.months and self.fields.match_day(day)

    def passed(self, wall: datetime) -> int:
        """How many of a matching day's times are at or before this one."""
        return bisect_right(self.minutes_of_day, wall.hour * 60 + wall.minute)

    def walls_after(self, wall: datetime) -> Iterator[datetime]:
        day, skip = wall.date(), self.passed(wall)
        last_year = min(wall.year + HORIZON_YEARS, MAXYEAR)
        while day.year <= last_year:
            if self.matches(day):
                for index in range(skip, len(self.minutes_of_day)):
                    yield datetime(day.year, day.month, day.day, *divmod(self.minutes_of_day[index], 60))
            skip = 0
            if day.month in self.fields.months:
                day += DAY
            else:
                day = (day.replace(day=28) + 4 * DAY).replace(day=1)

    def batches_back(self, start: datetime, end: datetime) -> Iterator[Batch]:
        """The matches after `start` and up to `end`, a day at a time, the last day first."""
        first, last = start.toordinal(), end.toordinal()
        for ordinal in range(last, first - 1, -1):
            if self.matches(day := date.fromordinal(ordinal)):
                low = self.passed(start) if ordinal == first else None
                high = self.passed(end) if ordinal == last else None
                yield datetime.combine(day, time(), UTC), self.minutes_of_day[low:high]


@dataclass(frozen=True)
class Cron(Schedule):
    kind = "cron"
    pattern: Pattern = field(compare=False, repr=False)

    def describe(self) -> str:
        return describe_cron(self.pattern.fields)

    def _next(self, t: datetime) -> datetime | None:
        return _cached_next(self, t)

    def _between(self, first: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        return _cached_between(self, first, min(until, END_OF_TIME), keep)

    def _find_next(self, t: datetime) -> datetime | None:
        wall = t.astimezone(self.zone).replace(tzinfo=None)
        if not self.pattern.follows_wall_clock:
            instants = (one_instant(each, self.zone) for each in self.pattern.walls_after(wall))
            return next((instant for instant in instants if instant > t), None)
        # In the first pass of a repeated hour, times that the clock has shown are still to come.
        rewind = every_instant(wall, self.zone)[-1] - t
        candidates: list[datetime] = []
        for each in self.pattern.walls_after(wall - rewind):
            passes = every_instant(each, self.zone)
            candidates += (instant for instant in passes if instant > t)
            if passes and passes[0] > t:
                break
        return min(candidates, default=None)

    def _find_between(self, first: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        count = 0
        newest: list[datetime] = []
        while until > first:
            start = until - min(STRIDE, until - first)
            for origin, minutes in self._batches_back(start, until):
                count += len(minutes)
                if wanted := keep - len(newest):
                    newest += (origin + minute * MINUTE for minute in minutes[::-1][:wanted])
            until = start
        return count, newest[::-1]

    def _batches_back(self, start: datetime, end: datetime) -> Iterator[Batch]:
        """Whole days where the clock runs evenly; one time after another only beside a transition."""
        local_start, local_end = start.astimezone(self.zone), end.astimezone(self.zone)
        offset = local_start.utcoffset() or timedelta(0)
        if offset == local_end.utcoffset() and not local_start.fold:
            for midnight, minutes in self.pattern.batches_back(local_start, local_end):
                yield midnight - offset, minutes
        elif end - start > HOUR:
            middle = start + (end - start) / 2
            yield from self._batches_back(middle, end)
            yield from self._batches_back(start, middle)
        else:
            for instant in reversed([*takewhile(lambda each: each <= end, self.times_after(start))]):
                yield instant, [0]


# Tasks that share a schedule ask the same question at the same moment.
_cached_next = lru_cache(maxsize=16_384)(Cron._find_next)
_cached_between = lru_cache(maxsize=256)(Cron._find_between)
