"""Running a task for past fire times."""

from contextlib import nullcontext
from datetime import UTC, date, datetime, time
from itertools import islice

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.api import plans
from django_sched.api.plans import Occurrence, Plan, PlanBuilder
from django_sched.api.runs import check_by
from django_sched.db import Store
from django_sched.db.dependencies import DependencyResolver
from django_sched.editing.scheduled import TaskRef
from django_sched.editing.writer import get_task
from django_sched.models import Run, Task
from django_sched.models.database import utcnow, writing
from django_sched.rules.timing import INSTANT
from django_sched.text.user_input import moment


def backfill(
    task: TaskRef,
    start: date | str,
    end: date | str,
    *,
    downstream: bool = True,
    upstream: bool = False,
    rerun: bool = False,
    dry_run: bool = False,
    by: str = "",
) -> Plan:
    """Make a run for each fire time in the range that is not done or under way. Returns them, oldest first.

    `downstream` also makes the runs that belong with these, and `upstream` the inputs that are missing.
    `rerun` also repeats completed runs. With `dry_run`, nothing is stored.
    """
    check_by(by)
    with nullcontext() if dry_run else writing():
        task = get_task(task)
        if not task.enabled:
            raise ValidationError(_("%s is paused. Resume it to backfill.") % task.name)
        builder = PlanBuilder(is_backfill=True, upstream=upstream, rerun=rerun, by=by)
        if times := _times(builder.resolver, task, start, end):
            builder.add_times(task.pk, times)
            if downstream:
                builder.add_downstream(task.pk)
        plan = builder.plan()
        if plan and not dry_run:
            plans.store(plan)
            plan[:] = _stored(plan, builder.now)
        return plan


def backfill_times(task: TaskRef, start: date | str, end: date | str) -> list[datetime]:
    """The task's fire times from `start` to `end`, both included, up to now. Its zone is the default."""
    return _times(DependencyResolver(Store(), utcnow()), get_task(task), start, end)


def _times(resolver: DependencyResolver, task: Task, start: date | str, end: date | str) -> list[datetime]:
    schedule = task.timing.parse()
    resolver.load_prerequisites([task.pk])
    if not (timeline := resolver.graph.timeline(task.pk)):
        text = _("%s follows a task without fire times, so it has none to backfill.")
        raise ValidationError(
            (text if schedule.kind == "after" else _("%s has no fire times to backfill.")) % task.name
        )
    zone = schedule.zone if task.timezone else timeline.zone
    start, end = moment(start, zone).astimezone(UTC), moment(end, zone, day_at=time.max).astimezone(UTC)
    if end < start:
        raise ValidationError(_("The end is before the start."))
    start, end = start - INSTANT, min(end, resolver.graph.now)
    history = resolver.histories([task.pk], start, end)[task.pk]
    times = list(islice(history.between(start, end), limits.BACKFILL + 1))
    if len(times) > limits.BACKFILL:
        raise plans.too_many()
    return times


def _stored(plan: Plan, due_at: datetime) -> list[Run]:
    """The plan's runs as they were stored, with their ids."""
    wanted = {(Occurrence.of(run), run.attempt) for run in plan}
    in_range = Run.objects.filter(scheduled_for__range=(plan[0].scheduled_for, plan[-1].scheduled_for))
    made = in_range.filter(task__in={run.task_id for run in plan}, due_at=due_at).order_by(
        "scheduled_for", "pk"
    )
    return [run for run in made if (Occurrence.of(run), run.attempt) in wanted]
