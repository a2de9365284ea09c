"""Schedules that fire when the local clock shows certain times. The daylight-saving rule is here."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from itertools import takewhile
from typing import Any, cast

from django_sched.schedules.kinds import DAY, HORIZON, Schedule
from django_sched.schedules.zones import every_instant, one_instant

SECOND, HOUR = timedelta(seconds=1), timedelta(hours=1)
# No zone changes its offset and changes it back within this time.
STRIDE = timedelta(days=3)
# Between these, an instant can be shown in any zone.
START_OF_TIME, END_OF_TIME = datetime.min.replace(tzinfo=UTC) + DAY, datetime.max.replace(tzinfo=UTC) - DAY
# The calendar repeats, so a pattern with no start of its own can be tried from any instant.
SOME_TIME = datetime(2026, 1, 1, tzinfo=UTC)

Batch = tuple[datetime, Sequence[int]]
"""Fire times, as an origin and the seconds after it."""


class Pattern(ABC):
    """The local times at which a schedule fires, without regard to any zone."""

    first_day, last_day = date.min, date.max
    follows_clock_changes = False
    """Whether a time that the clock skips is lost, and one that it repeats fires twice."""

    @abstractmethod
    def times_on(self, day: date) -> Sequence[int]:
        """The day's fire times in seconds after midnight, in order."""

    @abstractmethod
    def describe(self) -> str: ...

    def occurrences_at(self, wall: datetime) -> list[Any]:
        """Keys for what fires at this time. An occurrence keeps its key wherever a calendar puts it."""
        return [wall]

    def time_of(self, occurrence: Any) -> datetime | None:
        """When the occurrence with this key fires, if it does."""
        return cast(datetime, occurrence)

    def times_after(self, wall: datetime) -> Iterator[datetime]:
        """The naive fire times after `wall`, as far as the horizon."""
        today = wall.date()
        first = max(today, self.first_day).toordinal()
        for ordinal in range(first, min(first + HORIZON.days, self.last_day.toordinal()) + 1):
            times = self.times_on(day := date.fromordinal(ordinal))
            for index in range(_passed(times, wall) if day == today else 0, len(times)):
                yield datetime.fromordinal(ordinal) + times[index] * SECOND

    def batches_back(self, start: datetime, end: datetime) -> Iterator[Batch]:
        """The fire times after `start` and up to `end`, a day at a time, the last day first."""
        first, last = start.toordinal(), end.toordinal()
        for ordinal in range(last, first - 1, -1):
            if times := self.times_on(day := date.fromordinal(ordinal)):
                low = _passed(times, start) if ordinal == first else None
                high = _passed(times, end) if ordinal == last else None
                yield datetime.combine(day, time(), UTC), times[low:high]


def seconds_of_day(wall: datetime) -> int:
    return wall.hour * 3600 + wall.minute * 60 + wall.second


def _passed(times: Sequence[int], wall: datetime) -> int:
    return bisect_right(times, seconds_of_day(wall))


@dataclass(frozen=True)
class WallClock(Schedule):
    pattern: Pattern

    def describe(self) -> str:
        return self.pattern.describe()

    def ever_fires(self) -> bool:
        if self.pattern.first_day == date.min:
            return bool(self.next_after(SOME_TIME))
        return bool(self.next_after(datetime.combine(self.pattern.first_day - DAY, time(), UTC)))

    def counterparts(self, t: datetime, other: Schedule) -> list[datetime]:
        if not isinstance(other, WallClock):
            return []
        wall = t.astimezone(self.zone).replace(tzinfo=None)
        walls = filter(None, map(other.pattern.time_of, self.pattern.occurrences_at(wall)))
        return [t if each == wall else one_instant(each, self.zone) for each in walls]

    def _next(self, t: datetime) -> datetime | None:
        return _cached_next(self, t)

    def _latest(self, t: datetime, anchor: datetime | None) -> datetime | None:
        return _cached_latest(self, min(t, END_OF_TIME))

    def _between(self, first: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        return _cached_between(self, first, min(until, END_OF_TIME), keep)

    def _find_next(self, t: datetime) -> datetime | None:
        wall = t.astimezone(self.zone).replace(tzinfo=None)
        if not self.pattern.follows_clock_changes:
            instants = (one_instant(each, self.zone) for each in self.pattern.times_after(wall))
            return next((instant for instant in instants if instant > t), None)
        # In the first pass of a repeated hour, times that the clock has shown are still to come.
        rewind = every_instant(wall, self.zone)[-1] - t
        candidates: list[datetime] = []
        for each in self.pattern.times_after(wall - rewind):
            passes = every_instant(each, self.zone)
            candidates += (instant for instant in passes if instant > t)
            if passes and passes[0] > t:
                break
        return min(candidates, default=None)

    def _find_latest(self, t: datetime) -> datetime | None:
        first, last = (
            datetime.combine(day, time(), UTC) for day in (self.pattern.first_day, self.pattern.last_day)
        )
        end = last + STRIDE if t - last > STRIDE else t
        start = end - min(HORIZON, end - first + DAY, end - START_OF_TIME)
        batches = self._batches_back(start, end)
        return next((origin + seconds[-1] * SECOND for origin, seconds in batches if seconds), None)

    def _find_between(self, first: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        count = 0
        newest: list[datetime] = []
        for origin, seconds in self._batches_back(first, until):
            count += len(seconds)
            if wanted := keep - len(newest):
                newest += (origin + second * SECOND for second in seconds[::-1][:wanted])
        return count, newest[::-1]

    def _batches_back(self, start: datetime, end: datetime) -> Iterator[Batch]:
        """The fire times after `start` and up to `end`, the last batch first."""
        while end > start:
            earlier = end - min(STRIDE, end - start)
            yield from self._stride_back(earlier, end)
            end = earlier

    def _stride_back(self, start: datetime, end: datetime) -> Iterator[Batch]:
        """Takes whole days while the offset is constant, and single times only beside a clock change."""
        local_start, local_end = start.astimezone(self.zone), end.astimezone(self.zone)
        offset = local_start.utcoffset() or timedelta(0)
        if offset == local_end.utcoffset() and not local_start.fold:
            for midnight, seconds in self.pattern.batches_back(local_start, local_end):
                yield midnight - offset, seconds
        elif end - start > HOUR:
            middle = start + (end - start) / 2
            yield from self._stride_back(middle, end)
            yield from self._stride_back(start, middle)
        else:
            for instant in reversed([*takewhile(lambda each: each <= end, self.times_after(start))]):
                yield instant, [0]


# Tasks that share a schedule ask the same question at the same moment.
_cached_next = lru_cache(maxsize=16_384)(WallClock._find_next)
_cached_latest = lru_cache(maxsize=16_384)(WallClock._find_latest)
_cached_between = lru_cache(maxsize=256)(WallClock._find_between)
