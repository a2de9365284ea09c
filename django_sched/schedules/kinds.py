"""What every schedule can do, and the kinds that do not follow the local clock."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import ClassVar, Literal
from zoneinfo import ZoneInfo

from django.utils.translation import gettext as _

from django_sched.text.durations import format_duration

Kind = Literal["cron", "rule", "every", "at", "after", "manual"]

DAY = timedelta(days=1)
# How far to look for a fire time. Cron's rarest day, 29 February on a given weekday, can take 40 years.
HORIZON = 50 * 366 * DAY


@dataclass(frozen=True)
class Schedule(ABC):
    """Takes aware times in any zone, and gives them in UTC."""

    kind: ClassVar[Kind]
    text: str
    zone: ZoneInfo

    @property
    def interval(self) -> timedelta | None:
        return None

    @abstractmethod
    def describe(self) -> str: ...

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
        count, last = self._between(first, until, keep)
        return count + 1, [first, *last] if count < keep else list(last)

    def counterparts(self, t: datetime, other: "Schedule") -> list[datetime]:
        """When `other`, the same text with another calendar, fires the occurrences that this fires at `t`."""
        return []

    def _next(self, t: datetime) -> datetime | None:
        return None

    def _latest(self, t: datetime, anchor: datetime | None) -> datetime | None:
        return None

    def _between(self, first: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        """As `span`, without `first` itself."""
        return 0, []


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

    def _between(self, first: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        count = (until - first) // self.step
        return count, [first + self.step * (n + 1) for n in range(max(count - keep, 0), count)]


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
