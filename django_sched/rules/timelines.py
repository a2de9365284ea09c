"""When a task has occurrences. Pure.

Each task that fires by a clock, or follows tasks that do, has a `Timeline` from the schedules alone.
Its `History` also knows the occurrences that it had under earlier schedules.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django_sched.rules.rows import RunSummary
from django_sched.rules.timing import INSTANT, ScheduleState
from django_sched.schedules import Schedule

REFERENCE_DAY = datetime(2024, 1, 1)
"""Any fixed day would do. It is a Monday and the first of a month, so that weeks and months begin with it."""


class Timeline(ABC):
    """Every time at which a task has an occurrence, in the past and in the future."""

    zone: ZoneInfo

    @abstractmethod
    def latest(self, at: datetime) -> datetime | None:
        """The latest occurrence at or before this time."""

    @abstractmethod
    def next_after(self, at: datetime) -> datetime | None:
        """The first occurrence after this time."""

    def unlimited(self) -> "Timeline":
        """The same, without any start or end date."""
        return self

    def includes(self, at: datetime) -> bool:
        return self.latest(at) == at

    def previous(self, at: datetime) -> datetime | None:
        return self.latest(at - INSTANT)

    def between(self, after: datetime, until: datetime) -> Iterator[datetime]:
        """The occurrences after one time, up to and including another."""
        while (following := self.next_after(after)) and following <= until:
            yield (after := following)


def of_schedule(schedule: Schedule, anchor: datetime) -> Timeline:
    """The timeline of a schedule with fire times. For `@every`, `anchor` is any one of them."""
    epoch = REFERENCE_DAY.replace(tzinfo=UTC)
    return _scheduled(schedule, epoch + (anchor - epoch) % schedule.interval if schedule.interval else epoch)


def of_follower(prerequisites: Iterable[Timeline]) -> Timeline:
    """The timeline of an `@after` task."""
    distinct = frozenset(prerequisites)
    return next(iter(distinct)) if len(distinct) == 1 else _joined(distinct)


def limited(timeline: Timeline, starts_at: datetime | None, ends_at: datetime | None) -> Timeline:
    return _limited(timeline, starts_at, ends_at) if starts_at or ends_at else timeline


@lru_cache(maxsize=4_096)  # the tasks of a burst ask the same
def previous_fire_time(schedule: Schedule, at: datetime) -> datetime | None:
    return schedule.latest_at_or_before(at - INSTANT, anchor=at)


class _Scheduled(Timeline):
    def __init__(self, schedule: Schedule, anchor: datetime) -> None:
        self.schedule, self.anchor, self.zone = schedule, anchor, schedule.zone

    def latest(self, at: datetime) -> datetime | None:
        return self.schedule.latest_at_or_before(at, self.anchor)

    def next_after(self, at: datetime) -> datetime | None:
        if interval := self.schedule.interval:
            at -= (at - self.anchor) % interval
        return self.schedule.next_after(at)


class Limited(Timeline):
    def __init__(self, timeline: Timeline, starts_at: datetime | None, ends_at: datetime | None) -> None:
        self.timeline, self.starts_at, self.ends_at, self.zone = timeline, starts_at, ends_at, timeline.zone

    def latest(self, at: datetime) -> datetime | None:
        found = self.timeline.latest(min(at, self.ends_at or at))
        return found if found and found >= (self.starts_at or found) else None

    def next_after(self, at: datetime) -> datetime | None:
        found = self.timeline.next_after(max(at, self.starts_at - INSTANT) if self.starts_at else at)
        return found if found and found <= (self.ends_at or found) else None

    def unlimited(self) -> Timeline:
        return self.timeline.unlimited()


class History(Timeline):
    """A task's occurrences: its scheduled runs, and its fire times where no run's interval holds them.

    Say that a task ran daily at 02:00, and was made hourly on Monday at 14:30. Its next run, at 15:00, stands
    for the time since 02:00. So its occurrences on Monday are 02:00, 15:00, 16:00 and so on. 03:00 is none,
    although the schedule now has it: no dependent waits for it, and no backfill makes it.

    The answers hold only for the period whose runs are given, with the nearest run on each side.
    """

    def __init__(
        self, timeline: Timeline, runs: Iterable[RunSummary], position: ScheduleState | None
    ) -> None:
        self.timeline, self.zone = timeline, timeline.zone
        self._last_at = position.last_at if position else None
        starts: dict[datetime, datetime | None] = {}
        """Where the interval starts that ends at each time."""
        edges: list[datetime | None] = []
        if position and position.last_at and position.next_at:  # the coming run has its interval already
            starts[position.next_at] = position.last_at
        for run in runs:
            if not run.is_manual:
                starts[run.scheduled_for] = run.interval_start
                edges.append(run.covers_until)
        # Time that has no run, such as a pause, ends with an occurrence, so that a backfill can fill it all.
        others = [at for at in [*edges, *starts.values()] if at and at not in starts and timeline.latest(at)]
        self._starts = dict.fromkeys(others) | starts
        self._ends = sorted(self._starts)

    def latest(self, at: datetime) -> datetime | None:
        before, after = self._around(at)
        planned = self.timeline.latest(min(at, self._starts[after] or at) if after else at)
        return max(filter(None, [before, planned]), default=None)

    def next_after(self, at: datetime) -> datetime | None:
        after, planned = self._around(at)[1], self.timeline.next_after(at)
        if after and planned and planned <= (self._starts[after] or after):
            return planned
        return after or planned

    def is_certain(self, at: datetime) -> bool:
        """Whether stored runs or the cursor, and not only today's schedule, vouch for `latest(at)`."""
        before, after = self._around(at)
        start = self._starts[after] if after else None
        return (
            before == at
            or bool(start and start <= at)
            or not self._last_at
            or self._last_at <= (before or at)
        )

    def _around(self, at: datetime) -> tuple[datetime | None, datetime | None]:
        """The last known occurrence at or before this time, and the first after it."""
        index = bisect_right(self._ends, at)
        return self._ends[index - 1] if index else None, next(iter(self._ends[index : index + 1]), None)


class _Window(NamedTuple):
    """A period that holds an occurrence of every prerequisite, and would not if it were any shorter."""

    start: datetime
    end: datetime


class _Joined(Timeline):
    """The timeline of a join: it has an occurrence at the end of each chosen window.

    Of two windows that overlap, only one can be chosen, since no input is used twice. The shorter one wins.
    So daily tasks at 02:00 and 03:00 are joined at 03:00, not at 02:00 with the day before's second input.
    """

    MOST_REMEMBERED = 4_096

    def __init__(self, inputs: frozenset[Timeline]) -> None:
        self.zone = min((each.zone for each in inputs), key=str)
        # Of two windows of one length, the one wins that begins with the input that is earlier in the day.
        midnight = REFERENCE_DAY.replace(tzinfo=self.zone).astimezone(UTC)
        self.inputs = sorted(inputs, key=lambda each: each.next_after(midnight - INSTANT) or midnight)
        self._chosen: dict[_Window, bool] = {}
        self.latest = lru_cache(self.MOST_REMEMBERED)(self.latest)  # type: ignore[method-assign]
        self.next_after = lru_cache(self.MOST_REMEMBERED)(self.next_after)  # type: ignore[method-assign]

    def latest(self, at: datetime) -> datetime | None:
        window = self._last_window_by(at)
        while window and not self._is_chosen(window):
            window = self._last_window_by(window.end - INSTANT)
        return window.end if window else None

    def next_after(self, at: datetime) -> datetime | None:
        last = self._last_window_by(at)
        window = self._first_window_after(last.start) if last else self._first_window_ending_after(at)
        while window and not self._is_chosen(window):
            window = self._first_window_after(window.start)
        return window.end if window else None

    def unlimited(self) -> Timeline:
        return of_follower(each.unlimited() for each in self.inputs)

    def _is_chosen(self, window: _Window) -> bool:
        if window not in self._chosen:
            if len(self._chosen) > self.MOST_REMEMBERED:
                self._chosen.clear()
            rank = self._rank(window)
            better = (other for other in self._overlapping(window) if self._rank(other) < rank)
            self._chosen[window] = not any(map(self._is_chosen, better))
        return self._chosen[window]

    def _rank(self, window: _Window) -> tuple[timedelta, int]:
        first = next(n for n, each in enumerate(self.inputs) if each.latest(window.end) == window.start)
        return window.end - window.start, first

    def _overlapping(self, window: _Window) -> Iterator[_Window]:
        other: _Window | None = window
        while other and (other := self._last_window_by(other.end - INSTANT)) and other.end >= window.start:
            yield other
        other = window
        while other and (other := self._first_window_after(other.start)) and other.start <= window.end:
            yield other

    def _last_window_by(self, at: datetime) -> _Window | None:
        if not (start := self._latest_start(at)):
            return None
        return _Window(start, self._earliest_end(start - INSTANT) or at)

    def _first_window_after(self, at: datetime) -> _Window | None:
        if not (end := self._earliest_end(at)):
            return None
        return _Window(self._latest_start(end) or at, end)

    def _first_window_ending_after(self, at: datetime) -> _Window | None:
        """The very first window, given a time by which some input has had no occurrence."""
        firsts = [at if each.latest(at) else each.next_after(at) for each in self.inputs]
        return self._last_window_by(max(filter(None, firsts))) if all(firsts) else None

    def _latest_start(self, end: datetime) -> datetime | None:
        times = [each.latest(end) for each in self.inputs]
        return min(filter(None, times)) if all(times) else None

    def _earliest_end(self, after: datetime) -> datetime | None:
        times = [each.next_after(after) for each in self.inputs]
        return max(filter(None, times)) if all(times) else None


# Equal timelines are one object, so that a diamond, or a join of tasks with one schedule, is no join at all.
_scheduled = lru_cache(maxsize=4_096)(_Scheduled)
_limited = lru_cache(maxsize=4_096)(Limited)
_joined = lru_cache(maxsize=256)(_Joined)
