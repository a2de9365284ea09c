"""By when an occurrence must have completed, and whether it is late. Pure."""

import re
from datetime import datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import schedules
from django_sched.rules.states import Reason, State
from django_sched.rules.timing import INSTANT
from django_sched.text.durations import format_duration, parse_duration
from django_sched.text.user_input import quoted, tidy

SHORTEST = timedelta(seconds=1)
TIME_OF_DAY = re.compile(r"by ?(\d\d?)(?::([0-5]\d)(?::00)?)? ?(?:([ap])\.?m\.?)?", re.ASCII | re.IGNORECASE)
EXCUSES = (Reason.DISABLED, Reason.SKIPPED_BY_JOB, Reason.NOTHING_FAILED)
"""A run that ended for one of these had nothing to do."""


class Within(NamedTuple):
    duration: timedelta

    def __str__(self) -> str:
        return format_duration(self.duration)

    def of(self, at: datetime, zone: ZoneInfo) -> datetime:
        """The deadline of the occurrence at this time."""
        return at + self.duration

    def passed(self, now: datetime, zone: ZoneInfo) -> datetime:
        """The deadlines have passed of the occurrences up to and including the time returned."""
        return now - self.duration


class By(NamedTuple):
    """The next such time of day. So an occurrence at 06:00 that is due by 06:00 has until the next day."""

    time: time

    def __str__(self) -> str:
        return f"by {self.time:%H:%M}"

    def of(self, at: datetime, zone: ZoneInfo) -> datetime:
        return self._daily(zone).next_after(at) or at

    def passed(self, now: datetime, zone: ZoneInfo) -> datetime:
        return (self._daily(zone).latest_at_or_before(now) or now) - INSTANT

    def _daily(self, zone: ZoneInfo) -> schedules.Schedule:
        """A schedule knows what to do on the days when the clocks change."""
        return schedules.parse(f"{self.time.minute} {self.time.hour} * * *", zone.key)


Deadline = Within | By


@lru_cache(maxsize=1_024)
def parse(typed: str) -> Deadline:
    """Read "4h" or "by 06:00", or raise a ValidationError."""
    text = tidy(typed)
    if text.lower().startswith("by"):
        return By(_time_of_day(text))
    if re.fullmatch(r"\d\d?:\d\d(:\d\d)?", text):
        message = _('%s could be a time of day or a duration. Write it like "by 06:00", or like "6h".')
        raise ValidationError(message % quoted(text))
    if (duration := parse_duration(text)) < SHORTEST:
        raise ValidationError(_("A deadline must be at least %s.") % format_duration(SHORTEST))
    return Within(duration)


def _time_of_day(text: str) -> time:
    if found := TIME_OF_DAY.fullmatch(text):
        hour, minute, half = int(found[1]), int(found[2] or 0), (found[3] or "").lower()
        if half and 1 <= hour <= 12:
            return time(hour % 12 + (12 if half == "p" else 0), minute)
        if not half and found[2] and hour < 24:
            return time(hour, minute)
    message = _('%s has no time of day. Write it like "by 06:00". It is read in the task\'s time zone.')
    raise ValidationError(message % quoted(text))


class Attempt(NamedTuple):
    state: str
    reason: str
    finished_at: datetime | None


def is_met(deadline: datetime, attempts: list[Attempt]) -> bool:
    """Whether an attempt completed in time, or the last had nothing to do. A later rerun changes nothing."""
    in_time = any(a.state == State.COMPLETED and (a.finished_at or deadline) <= deadline for a in attempts)
    return in_time or (bool(attempts) and attempts[-1].reason in EXCUSES)
