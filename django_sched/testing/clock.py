from datetime import datetime, timedelta
from typing import Self

from django.db import transaction

from django_sched.models import Cursor, Run, Task
from django_sched.models.database import alias, utcnow
from django_sched.models.fields import InstantField
from django_sched.testing.driver import Driver
from django_sched.text.durations import parse_duration


def aware(time: datetime | str) -> datetime:
    """A time without a zone is in TIME_ZONE."""
    instant = InstantField().to_python(time)
    assert instant
    return instant


class Clock:
    """Inside `with`, the scheduler's time stands still until it is advanced.

    Given a `start`, the schedules of the tasks that exist are counted from then.
    """

    def __init__(self, start: datetime | str | None = None) -> None:
        self._start = aware(start) if start else None
        self._entered: Driver | None = None

    def __enter__(self) -> Self:
        if self._start:
            Task.objects.update(restarted_at=self._start)
            Cursor.objects.all().delete()
        self._entered = Driver(self._start or utcnow()).__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._driver.__exit__()
        self._entered = None

    @property
    def now(self) -> datetime:
        return self._driver.now

    def advance(self, by: timedelta | str = "0", *, to: datetime | str | None = None) -> list[Run]:
        """Let time pass and run what comes due. Returns the runs that ended, in that order."""
        self._driver.run_until(self._end(by, to))
        return self._driver.ended_runs()

    def preview(self, by: timedelta | str = "0", *, to: datetime | str | None = None) -> list[Run]:
        """What `advance` would return if every job succeeded. No job is called, and nothing is kept."""
        end = self._end(by, to)
        with transaction.atomic(alias()), Driver(self.now, pretend=True) as driver:
            driver.run_until(end)
            runs = driver.ended_runs()
            transaction.set_rollback(True, alias())
        return runs

    @property
    def _driver(self) -> Driver:
        if not self._entered:
            raise RuntimeError("Use the clock in a with statement: `with testing.Clock() as clock:`.")
        return self._entered

    def _end(self, by: timedelta | str, to: datetime | str | None) -> datetime:
        end = (aware(to) if to else self.now) + parse_duration(by)
        if end < self.now:
            raise ValueError(f"The clock is at {self.now}, and cannot go back to {end}.")
        return end
