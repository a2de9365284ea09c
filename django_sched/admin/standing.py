"""How tasks are doing: for the few on a page, and as filters over all of them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models import F, Q, QuerySet
from django.utils.translation import gettext as _

from django_sched import actions, health, timing
from django_sched.admin import history
from django_sched.display import state_label
from django_sched.models import Run, Task
from django_sched.models.database import utcnow
from django_sched.models.forecast import forecast
from django_sched.states import State


def action_problem(path: str) -> str:
    try:
        actions.resolve(path)
    except ValidationError as error:
        return " ".join(error.messages)
    return ""


def is_late(position: timing.Position) -> bool:
    return bool(position.fires_at and position.fires_at < utcnow() - health.OVERDUE)


def coming(position: timing.Position, now: datetime) -> Iterator[datetime]:
    """The fire times after `now`."""
    if not (at := position.fires_at):
        return
    schedule = position.timing.parse()
    if at <= now:
        at = schedule.next_after(now - (now - at) % schedule.interval if schedule.interval else now)
    while at := position.timing.clip(at):
        yield at
        at = schedule.next_after(at)


@dataclass
class Standing:
    task: Task
    position: timing.Position
    problem: str
    latest: Run | None
    """Skips aside."""
    last_ended: Run | None

    @property
    def status(self) -> tuple[str, str]:
        """The kind of badge and its words."""
        if self.latest and self.latest.state == State.RUNNING:
            return self.latest.state, state_label(self.latest)
        if not self.task.enabled:
            return "paused", _("Paused")
        if self.problem:
            return "broken", _("Broken")
        if is_late(self.position):
            return "overdue", _("Overdue")
        if self.latest:
            return self.latest.state, state_label(self.latest)
        return "idle", _("Not run yet")

    @cached_property
    def schedule(self) -> str:
        try:
            return self.position.timing.parse().describe()
        except ValidationError:
            return self.task.schedule

    @property
    def why_no_time(self) -> str:
        if not self.task.enabled:
            return _("Not while paused")
        if self.position.problem:
            return _("Not until mended")
        if self.position.done:
            return _("Done: it runs once")
        kind = self.position.timing.parse().kind
        if kind == "after":
            return _("After its prerequisites")
        return _("When started by hand") if kind == "manual" else _("No more fire times")


def standings(tasks: Collection[Task]) -> dict[int, Standing]:
    positions = forecast(tasks)
    ids = history.of_each(
        positions.keys(), history.latest("pk", history.NOT_SKIPPED), history.latest("pk", history.ENDED)
    )
    runs = {run.pk: run for run in history.light().filter(pk__in={pk for two in ids.values() for pk in two})}
    problems = {path: action_problem(path) for path in {task.action for task in tasks}}
    return {
        task.pk: Standing(
            task,
            positions[task.pk],
            positions[task.pk].problem or problems[task.action],
            *map(runs.get, ids.get(task.pk, (0, 0))),
        )
        for task in tasks
    }


SEEN = Q(cursor__schedule=F("schedule"), cursor__restarted_at=F("restarted_at"))
"""A scheduler has applied the task's latest edit, so its cursor can be believed."""


def _unseen(tasks: QuerySet[Task]) -> Iterator[tuple[int, timing.Position]]:
    rows = tasks.filter(Q(cursor=None) | ~SEEN).order_by().values_list("pk", *timing.Timing._fields)
    now = utcnow()
    for pk, schedule, zone, *rest in rows:
        yield pk, timing.reposition(None, timing.Timing(schedule, zone or settings.TIME_ZONE, *rest), now)[0]


def failing(tasks: QuerySet[Task]) -> QuerySet[Task]:
    return tasks.alias(last=history.latest("state", history.ENDED)).filter(last=State.FAILED)


def overdue(tasks: QuerySet[Task]) -> QuerySet[Task]:
    tasks = tasks.filter(enabled=True)
    late = Q(cursor__next_at__lt=utcnow() - health.OVERDUE, cursor__done=False)
    return tasks.filter(SEEN & late | Q(pk__in=[pk for pk, position in _unseen(tasks) if is_late(position)]))


def broken(tasks: QuerySet[Task]) -> QuerySet[Task]:
    paths = tasks.order_by().values_list("action", flat=True).distinct()
    return tasks.filter(
        SEEN & Q(cursor__problem__gt="")
        | Q(pk__in=[pk for pk, position in _unseen(tasks) if position.problem])
        | Q(action__in=[path for path in paths if action_problem(path)])
    )
