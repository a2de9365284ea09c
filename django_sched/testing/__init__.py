"""Run tasks in a project's own tests: in this process and this transaction, on a simulated clock."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Self

from django.core.exceptions import ValidationError
from django.db import transaction

from django_sched import api, declarations, schedules
from django_sched.editing.scheduled import TaskRef
from django_sched.models import Cursor, DeadlineState, Run, Task, dependency
from django_sched.models.database import alias, utcnow
from django_sched.models.fields import InstantField
from django_sched.runtime.context import CurrentRun, Interval, Prerequisite, Wake
from django_sched.services.deadlines import Late
from django_sched.testing.driver import Driver, WithLatestOnly, WithoutFollowers, unused_instant
from django_sched.text.durations import parse_duration

__all__ = ["Clock", "FakeRun", "Prerequisite", "Wake", "load_declarations", "run", "run_pipeline"]


def load_declarations() -> None:
    """Store the tasks that `@api.scheduled` declares, as a starting scheduler does."""
    found = declarations.find()
    if problems := found.problems or declarations.store(found):
        raise ValidationError(problems)


def run(task: TaskRef, kwargs: Mapping[str, Any] | None = None) -> Run:
    """Run one task, without its prerequisites or dependents, with its retries. Returns the last attempt."""
    task = api.get_task(task)
    with Driver(unused_instant(), schedules=False, tasks=WithoutFollowers) as driver:
        first = api.run_now(task, kwargs, ignore_prerequisites=True)
        driver.settle()
    return task.runs.filter(scheduled_for=first.scheduled_for, key="").latest("attempt")


def run_pipeline(task: TaskRef) -> dict[str, Run]:
    """Run a task, its dependents and all they wait for, as one occurrence. Returns last attempts by name."""
    chosen = {api.get_task(task).pk}
    chosen |= {dependent for dependent, _other in dependency.downstream(chosen)}
    chosen |= {prerequisite for _other, prerequisite in dependency.upstream(chosen)}
    at = unused_instant()
    with Driver(at, schedules=False, tasks=WithLatestOnly) as driver:
        for member in Task.objects.filter(pk__in=chosen, enabled=True).order_by("pk"):
            if not schedules.is_after(member.schedule):  # those follow by themselves
                api.run_now(member)
        driver.settle()
    return {each.task.name: each for each in driver.ended_runs() if each.scheduled_for == at and not each.key}


class Clock:
    """Inside `with`, the scheduler's time stands still until it is advanced.

    Given a `start`, the schedules of the tasks that exist are counted from then.
    """

    def __init__(self, start: datetime | str | None = None) -> None:
        self._start = _aware(start) if start else None
        self._entered: Driver | None = None

    def __enter__(self) -> Self:
        if self._start:
            Task.objects.update(restarted_at=self._start, deadline_since=self._start)
            Cursor.objects.all().delete()
            DeadlineState.objects.all().delete()
        self._entered = Driver(self._start or utcnow()).__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._driver.__exit__()
        self._entered = None

    @property
    def now(self) -> datetime:
        return self._driver.now

    @property
    def late(self) -> list[Late]:
        """The `late` alerts so far, oldest first."""
        return self._driver.late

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
        end = (_aware(to) if to else self.now) + parse_duration(by)
        if end < self.now:
            raise ValueError(f"The clock is at {self.now}, and cannot go back to {end}.")
        return end


class FakeRun(CurrentRun):
    """Inside `with`, what `api.current_run()` returns to a job that is called directly. Needs no database."""

    def __init__(
        self,
        *,
        id: int = 1,
        task_name: str = "test",
        scheduled_for: datetime | str | None = None,
        attempt: int = 1,
        last_success: datetime | str | None = None,
        results: Mapping[str, Any] | None = None,
        prerequisites: Mapping[str, Prerequisite] | None = None,
        interval: tuple[datetime | str | None, datetime | str] | None = None,
        key: str = "",
        part: int | None = None,
        snoozes: int = 0,
        woken: Wake | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task: Task | None = None,
    ) -> None:
        self.reported: list[tuple[int, int | None]] = []
        """Each (done, total) that the job gave to `progress`."""
        start, end = interval or (None, scheduled_for or utcnow())
        at = _aware(scheduled_for or end)
        self.task = task or Task(name=task_name)
        super().__init__(id, 0, self.task.name, at, attempt, lambda *progress: self.reported.append(progress))
        self.key, self.part, self.snoozes, self.kwargs = key, part, snoozes, dict(kwargs or {})
        self.earlier_attempts = []
        self.woken = woken
        self.interval = Interval(_aware(start) if start else None, _aware(end))
        self.last_success = _aware(last_success) if last_success else None
        completed = {name: Prerequisite(result=result) for name, result in (results or {}).items()}
        self.prerequisites = completed | dict(prerequisites or {})


def _aware(time: datetime | str) -> datetime:
    """A time without a zone is in TIME_ZONE."""
    instant = InstantField().to_python(time)
    assert instant
    return instant
