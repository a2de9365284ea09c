"""Where a task stands in its schedule, and what an edit does to that. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from django.core.exceptions import ValidationError

from django_sched import schedules
from django_sched.rules.states import Reason

INSTANT = timedelta(microseconds=1)
READ_AHEAD = timedelta(hours=1)
"""The scheduler is not told of pending runs for a later time than this. It finds them when they are near."""
CLOCK_TOLERANCE = timedelta(minutes=5)
"""A stored time that is further ahead than this was written by a clock that has been corrected since."""
EARLIEST_PLAUSIBLE = datetime(2025, 1, 1, tzinfo=UTC)
"""A clock that shows an earlier time has not been set yet, so the stored times are the right ones."""


class ScheduleSpec(NamedTuple):
    """The fields of a task that decide when it fires, with the default zone filled in."""

    schedule: str
    timezone: str
    enabled: bool
    once: bool
    starts_at: datetime | None
    ends_at: datetime | None
    restarted_at: datetime
    closed_days: str = ""

    def parse(self) -> schedules.Schedule:
        return schedules.parse(self.schedule, self.timezone, self.closed_days, self.starts_at, is_stored=True)

    def clip(self, at: datetime | None) -> datetime | None:
        return None if at and self.ends_at and at > self.ends_at else at

    def covers(self, at: datetime) -> bool:
        return (self.starts_at or at) <= at <= (self.ends_at or at)

    def restarts(self, before: "ScheduleSpec") -> bool:
        """Whether changing from `before` to this starts the schedule afresh."""
        return (self.enabled and not before.enabled) or (
            (self.schedule, self.timezone, self.starts_at, self.closed_days)
            != (before.schedule, before.timezone, before.starts_at, before.closed_days)
        )


class ScheduleState(NamedTuple):
    timing: ScheduleSpec
    next_at: datetime | None
    """The first occurrence not yet accounted for. It stands still while the task is disabled."""
    last_at: datetime | None = None
    done: bool = False
    problem: str = ""

    @property
    def fires_at(self) -> datetime | None:
        return self.next_at if self.timing.enabled and not self.done else None

    @property
    def anchor(self) -> datetime:
        """For `@every`: a time that is a whole number of intervals from each occurrence."""
        return self.next_at or self.last_at or self.timing.starts_at or self.timing.restarted_at


class SkippedRange(NamedTuple):
    """Consecutive occurrences that did not run."""

    reason: str
    first: datetime
    last: datetime
    size: int


def reposition(
    old: ScheduleState | None, timing: ScheduleSpec, now: datetime
) -> tuple[ScheduleState, SkippedRange | None]:
    """The position under `timing`, and the occurrences of the old one that a restart leaves behind."""
    last_at, done = (old.last_at, old.done and timing.once) if old else (None, False)
    try:
        schedule = timing.parse()
    except ValidationError as error:
        return ScheduleState(timing, None, last_at, done, error.messages[0]), None
    if old and _has_only_a_new_calendar(old, timing, now):
        if not schedule.interval:
            return ScheduleState(timing, _first_not_run(old, timing, now), last_at, done), None
        if old.next_at and old.next_at <= now:  # what is due stays due, as far as the calendar now allows
            first = _first_after(old.next_at - schedule.interval, schedule, timing)
            return ScheduleState(timing, first, last_at, done), None
    if old is None or timing.restarted_at != old.timing.restarted_at:
        since = now if is_ahead(timing.restarted_at, now) else timing.restarted_at
    elif timing.restarts(old.timing) or old.problem or old.done != done or _reopened(old, timing):
        since = now  # the edit went round `save()`, so its time is unknown
    elif is_ahead(last_at or timing.restarted_at, now):
        return _rewound(old._replace(timing=timing), now), None
    else:
        return ScheduleState(timing, timing.clip(old.next_at), last_at, done), None
    skipped = _passed_over(old, since) if old else None
    if skipped:
        last_at = skipped.last
    if is_ahead(last_at, now):
        last_at = None
    since = max(since, last_at or since)
    if schedule.interval:
        since -= (since - _phase(old, timing, since)) % schedule.interval
    return ScheduleState(timing, _first_after(since, schedule, timing), last_at, done), skipped


def is_ahead(stored: datetime | None, now: datetime) -> bool:
    """Whether a time that should have passed was written by a clock that was ahead."""
    return stored is not None and stored - now > CLOCK_TOLERANCE and now >= EARLIEST_PLAUSIBLE


def _has_only_a_new_calendar(old: ScheduleState, timing: ScheduleSpec, now: datetime) -> bool:
    """Whether a task that is firing as usual differs from its cursor in nothing but the calendar."""
    if not timing.enabled or old.done or old.problem or is_ahead(old.last_at or timing.restarted_at, now):
        return False
    return old.timing != timing and old.timing == timing._replace(closed_days=old.timing.closed_days)


def _first_not_run(old: ScheduleState, timing: ScheduleSpec, now: datetime) -> datetime | None:
    """The first time under a new calendar that stands for an occurrence which has yet to run.

    Monday's occurrence has run, and then Monday is closed: it does not run again on Tuesday.
    The 31st is closed that morning, and its occurrence moves to the 30th: it is due at once.
    """
    schedule = timing.parse()
    try:
        before = old.timing.parse()
    except ValidationError:  # the old calendar names something that `holidays` no longer has
        before = schedule
    at = _first_after(max(timing.restarted_at, old.last_at or timing.restarted_at), schedule, timing)
    to_come = old.next_at or timing.ends_at
    passed = min(now, old.next_at - INSTANT) if old.next_at else now
    while at:
        earlier = schedule.counterparts(at, before)
        if not earlier:  # its day was closed before, and what has passed of such days does not run
            if at > passed:
                return at
            at = passed
        elif to_come and max(earlier) >= to_come:
            return at
        at = timing.clip(schedule.next_after(at))
    return None


def _phase(old: ScheduleState | None, timing: ScheduleSpec, restart: datetime) -> datetime:
    """What an `@every` task counts its intervals from when it restarts. A pause does not shift them."""
    if timing.starts_at:
        return timing.starts_at
    return old.anchor if old and old.timing.schedule == timing.schedule and not old.problem else restart


def _rewound(old: ScheduleState, now: datetime) -> ScheduleState:
    """Go back to the first occurrence after `now`. The unique key keeps those that ran from running again."""
    schedule, since = old.timing.parse(), now
    if schedule.interval:
        since -= (now - old.anchor) % schedule.interval
    first = _first_after(since, schedule, old.timing)
    return old._replace(next_at=min(filter(None, [first, old.next_at]), default=None), last_at=None)


def _first_after(since: datetime, schedule: schedules.Schedule, timing: ScheduleSpec) -> datetime | None:
    if timing.starts_at and timing.starts_at > since:
        since = timing.starts_at - (schedule.interval or INSTANT)
    return timing.clip(schedule.next_after(since))


def _reopened(old: ScheduleState, timing: ScheduleSpec) -> bool:
    return old.next_at is None and timing.ends_at != old.timing.ends_at


def _passed_over(old: ScheduleState, until: datetime) -> SkippedRange | None:
    if old.next_at is None or old.done:
        return None
    try:
        size, last = old.timing.parse().span(old.next_at, min(until, old.timing.ends_at or until))
    except ValidationError:  # a setting has outlawed the old schedule
        return None
    reason = Reason.MISSED if old.timing.enabled else Reason.DISABLED
    return SkippedRange(reason, old.next_at, last[0], size) if size else None


def interval_of(position: ScheduleState) -> timedelta | None:
    """The interval of an `@every` task that is going to fire."""
    if position.fires_at:
        with suppress(ValidationError):
            return position.timing.parse().interval
    return None


def align(
    positions: Mapping[int, ScheduleState], edges: Iterable[tuple[int, int]], now: datetime
) -> dict[int, tuple[ScheduleState, SkippedRange | None]]:
    """Move each `@every` task onto the instants of its oldest prerequisite with the same interval.

    `edges` are (task, prerequisite). Only the tasks that move are returned.
    """
    intervals = {task_id: interval_of(position) for task_id, position in positions.items()}
    peers = defaultdict(list)
    for task_id, prerequisite_id in edges:
        if intervals.get(task_id) and intervals[task_id] == intervals.get(prerequisite_id):
            peers[task_id].append(prerequisite_id)
    try:
        order = [task_id for task_id in TopologicalSorter(peers).static_order() if task_id in peers]
    except CycleError:  # written with raw SQL; such tasks give up waiting, and say so
        return {}
    moved: dict[int, tuple[ScheduleState, SkippedRange | None]] = {}
    for task_id in order:
        own, first_id = positions[task_id], min(peers[task_id])
        first = moved[first_id][0] if first_id in moved else positions[first_id]
        with suppress(OverflowError):  # its start lies at the end of time, and there is no step to keep
            if (at := _in_step(own, first)) and at != own.next_at:
                skipped = _passed_over(own, min(now, at - (intervals[task_id] or INSTANT)))
                last_at = skipped.last if skipped else own.last_at
                moved[task_id] = own._replace(next_at=own.timing.clip(at), last_at=last_at), skipped
    return moved


def _in_step(own: ScheduleState, first: ScheduleState) -> datetime | None:
    interval = interval_of(own)
    if not (interval and own.next_at and first.next_at):
        return None
    behind = (own.next_at - first.next_at) % interval
    if not behind:
        return own.next_at
    at = own.next_at - behind
    if own.timing.starts_at and at < own.timing.starts_at:
        at += interval
    at = at if at == first.last_at else max(at, first.next_at)
    return own.timing.parse().next_after(at - interval)  # its calendar may be closed then
