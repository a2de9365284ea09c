"""What every schedule can do, and its kinds. The daylight-saving rule is in `WallClock`."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from itertools import takewhile
from typing import Any, ClassVar, Literal, cast
from zoneinfo import ZoneInfo

from django.utils.translation import gettext as _

from django_sched.schedules.zones import every_instant, one_instant
from django_sched.text.durations import format_duration

Kind = Literal["cron", "rule", "every", "at", "after", "manual"]

DAY = timedelta(days=1)
# How far to look for a fire time. Cron's rarest day, 29 February on a given weekday, can take 40 years.
HORIZON = 50 * 366 * DAY
SECOND, HOUR = timedelta(seconds=1), timedelta(hours=1)
# No zone changes its offset and changes it back within this time.
STRIDE = timedelta(days=3)
# Between these, an instant can be shown in any zone.
START_OF_TIME, END_OF_TIME = datetime.min.replace(tzinfo=UTC) + DAY, datetime.max.replace(tzinfo=UTC) - DAY
# The calendar repeats, so a pattern with no start of its own can be tried from any instant.
SOME_TIME = datetime(2026, 1, 1, tzinfo=UTC)

Batch = tuple[datetime, Sequence[int]]
"""Fire times, as an origin and how many steps after it each is. A step is the interval, or else a second."""


@dataclass(frozen=True)
class Schedule(ABC):
    """Takes aware times in any zone, and gives them in UTC."""

    kind: ClassVar[Kind]
    text: str
    zone: ZoneInfo

    @property
    def interval(self) -> timedelta | None:
        return None

    @property
    def is_endless(self) -> bool:
        return False

    @abstractmethod
    def describe(self) -> str: ...

    def ever_fires(self) -> bool:
        return True

    def next_after(self, t: datetime) -> datetime | None:
        """The first fire time strictly after `t`, if there is one."""
        try:
            return self._next(t.astimezone(UTC))
        except OverflowError:
            return None

    def latest_at_or_before(self, t: datetime, anchor: datetime | None = None) -> datetime | None:
        """The last fire time that is not after `t`, if there is one.

        An interval has no times of its own, so `@every` needs an `anchor`: any one of its occurrences.
        """
        try:
            return self._latest(t.astimezone(UTC), anchor)
        except OverflowError:
            return None

    def times_after(self, t: datetime) -> Iterator[datetime]:
        while following := self.next_after(t):
            yield (t := following)

    def span(self, first: datetime, until: datetime, keep: int = 1) -> tuple[int, list[datetime]]:
        """How many occurrences lie from the occurrence `first` to `until` inclusive, and the last `keep`."""
        first, until = first.astimezone(UTC), until.astimezone(UTC)
        if first > until:
            return 0, []
        count, last = _cached_between(self, first, min(until, END_OF_TIME), keep)
        return count + 1, [first, *last] if count < keep else list(last)

    def counterparts(self, t: datetime, other: "Schedule") -> list[datetime]:
        """When `other`, the same text with another calendar, fires the occurrences that this fires at `t`."""
        return []

    def _next(self, t: datetime) -> datetime | None:
        return None

    def _latest(self, t: datetime, anchor: datetime | None) -> datetime | None:
        return None

    def _batches_back(self, start: datetime, end: datetime) -> Iterator[Batch]:
        """The fire times after the occurrence `start` and up to `end`, the last batch first."""
        return iter(())

    def _last_between(self, start: datetime, end: datetime) -> datetime | None:
        batches, step = self._batches_back(start, end), self.interval or SECOND
        return next((origin + steps[-1] * step for origin, steps in batches if steps), None)

    def _between(self, start: datetime, end: datetime, keep: int) -> tuple[int, list[datetime]]:
        """How many fire times lie after the occurrence `start` and up to `end`, and the last `keep`."""
        count, step = 0, self.interval or SECOND
        newest: list[datetime] = []
        for origin, steps in self._batches_back(start, end):
            count += len(steps)
            if wanted := keep - len(newest):
                newest += (origin + number * step for number in steps[::-1][:wanted])
        return count, newest[::-1]


@dataclass(frozen=True)
class Every(Schedule):
    kind = "every"
    step: timedelta

    @property
    def interval(self) -> timedelta:
        return self.step

    def describe(self) -> str:
        return _("Every %s") % format_duration(self.step)

    def _next(self, t: datetime) -> datetime | None:
        return t + self.step

    def _latest(self, t: datetime, anchor: datetime | None) -> datetime | None:
        return anchor and t - (t - anchor) % self.step

    def _batches_back(self, start: datetime, end: datetime) -> Iterator[Batch]:
        yield start, range(1, (end - start) // self.step + 1)


@dataclass(frozen=True)
class At(Schedule):
    kind = "at"
    instant: datetime

    def describe(self) -> str:
        wall = self.instant.astimezone(self.zone).replace(tzinfo=None)
        return _("Once, at %s") % wall.isoformat(" ", "seconds" if wall.second else "minutes")

    def counterparts(self, t: datetime, other: Schedule) -> list[datetime]:
        return [other.instant] if isinstance(other, At) else []

    def _next(self, t: datetime) -> datetime | None:
        return self.instant if self.instant > t else None

    def _latest(self, t: datetime, anchor: datetime | None) -> datetime | None:
        return self.instant if self.instant <= t else None


@dataclass(frozen=True)
class After(Schedule):
    kind = "after"

    def describe(self) -> str:
        return _("Whenever its prerequisites run")


@dataclass(frozen=True)
class Manual(Schedule):
    kind = "manual"

    def describe(self) -> str:
        return _("Only when started by hand")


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

    @property
    def is_endless(self) -> bool:
        return self.pattern.last_day == date.max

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
        return self._last_between(start, end)

    def _batches_back(self, start: datetime, end: datetime) -> Iterator[Batch]:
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
_cached_between = lru_cache(maxsize=256)(Schedule._between)
