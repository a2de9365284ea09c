"""Retrying runs by hand, and running a task for past fire times."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from datetime import UTC, date, datetime, time, tzinfo
from itertools import islice
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Left
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.api import plans
from django_sched.api.one_offs import lock_key
from django_sched.api.plans import Occurrence, Plan, PlanBuilder
from django_sched.api.runs import RunRef, check_by, get_run, insert
from django_sched.db import Store
from django_sched.db.dependencies import DependencyResolver
from django_sched.editing.scheduled import TaskRef
from django_sched.editing.writer import get_task
from django_sched.models import Run, Task
from django_sched.models.command import notify
from django_sched.models.database import batched, utcnow, writing
from django_sched.rules.states import NEVER_RAN, Reason, State, Trigger
from django_sched.rules.timing import INSTANT
from django_sched.text.results import Marker, recognised
from django_sched.text.user_input import moment


def retry(
    run: RunRef, downstream: bool = True, rerun: bool = False, *, upstream: bool = False, by: str = ""
) -> Run:
    """Make a new attempt at this run's occurrence and, with `downstream`, at the runs that it held back.

    `rerun` repeats completed runs: this one, and those that used it. `upstream` also makes missing inputs,
    and with `rerun` repeats the others.
    """
    check_by(by)
    with writing():
        run = get_run(run)
        if run.key and run.part is None:
            _check_key_is_free(run)
        new, plan = _plan(run, downstream, rerun, upstream, by)
        if not insert([new]):  # someone else was quicker
            raise _unfinished(new)
        plans.store([other for other in plan if other is not new])
        new = new.attempts().get(attempt=new.attempt)
        notify(runs=[new.pk])
    return new


def plan_retry(run: RunRef, downstream: bool = True, rerun: bool = False, *, upstream: bool = False) -> Plan:
    """The runs that `retry` would make, and what it would leave out. Nothing is stored."""
    return _plan(get_run(run), downstream, rerun, upstream, by="")[1]


def run_to_retry(task: Task) -> Run | None:
    """The task's latest occurrence, if it did not complete and has dependents. No extra run mends those."""
    last = task.runs.scheduled().so_far().newest_first().defer("output", "error", "result").first()
    # A retry of a skipped stretch would be for its first time, not its latest.
    is_gap = last and last.covers == 1 and (last.state == State.FAILED or last.reason in NEVER_RAN)
    return last if is_gap and task.dependents.exists() else None


def _plan(run: Run, downstream: bool, rerun: bool, upstream: bool, by: str) -> tuple[Run, Plan]:
    """The run's own next attempt, and the plan that includes it."""
    builder = PlanBuilder(is_backfill=False, upstream=upstream, rerun=rerun, by=by)
    last = run.attempts().latest("attempt")
    _check(last, rerun=rerun)
    new = builder.add_attempt(last)
    new.by_hand = True
    if last.part is not None:
        _plan_part(last, new, builder)
    if downstream:
        builder.add_downstream(run.task_id)
        # An extra run that never got its turn has no followers yet. Without `due_at`, it gets them.
        is_extra = last.trigger in (Trigger.MANUAL, Trigger.ONE_OFF) and last.attempt == 1
        if is_extra and (not last.due_at or last.reason == Reason.OVERLAP):
            new.due_at = None
    return new, builder.plan()


def _plan_part(last: Run, new: Run, builder: PlanBuilder) -> None:
    """Give the new attempt its part's item. If the step has ended, it gathers its parts again."""
    step = Run(task_id=last.task_id, scheduled_for=last.scheduled_for, key=last.step_key).attempts().last()
    if not step or not step.part_runs().filter(pk=last.pk).exists():
        raise ValidationError(_("This part no longer belongs to its step. Retry the step instead."))
    if isinstance(recognised(last.item), Marker):  # only 0.2.0 made such parts
        raise ValidationError(_("This part's item was not stored. Rerun its source instead."))
    new.part, new.item, new.used, new.ignore_prerequisites = last.part, last.item, last.used, True
    if step.has_ended:
        gathering = builder.add_attempt(step)
        gathering.parts, gathering.used, gathering.by_hand = step.parts, step.used, True


def _check(last: Run, *, rerun: bool) -> None:
    if not last.has_ended:
        raise _unfinished(last)
    if last.state == State.COMPLETED and not rerun:
        text = _("Attempt %d at this occurrence has completed. Ask for a rerun to repeat it.")
        raise ValidationError(text % last.attempt)
    if last.key and last.part is None and last.used and not last.ignore_prerequisites:
        # Without the run that it followed, it would take its prerequisite's latest instead.
        others = Run.objects.filter(key=last.key, scheduled_for=last.scheduled_for)
        followed = others.filter(task__dependents__task=last.task_id)
        if not (followed.exists() or Run.objects.filter(pk__in=last.used).exists()):
            raise ValidationError(
                _("The run that this one used has been pruned. Start again from that task.")
            )
    if last.trigger == Trigger.ONE_OFF and not last.due_at and last.scheduled_for > utcnow():
        raise ValidationError(_("This run was cancelled before its time. Schedule a new one instead."))


def _check_key_is_free(run: Run) -> None:
    for other in lock_key(run.task_id, run.key):
        if other.scheduled_for != run.scheduled_for:
            raise ValidationError(_("Run %d has the same key, and has not ended yet.") % other.pk)


def _unfinished(run: Run) -> ValidationError:
    return ValidationError(_("Attempt %d at this occurrence has not ended yet.") % run.attempt)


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


def backfill_zone(task: Task, resolver: DependencyResolver | None = None) -> tzinfo:
    """The zone of a backfill's days. An `@after` task without one takes that of the tasks that it follows."""
    schedule, resolver = task.timing.parse(), resolver or DependencyResolver(Store(), utcnow())
    resolver.load_prerequisites([task.pk])
    if not (timeline := resolver.graph.timeline(task.pk)):
        text = _("%s follows a task without fire times, so it has none to backfill.")
        raise ValidationError(
            (text if schedule.kind == "after" else _("%s has no fire times to backfill.")) % task.name
        )
    return schedule.zone if task.timezone else timeline.zone


def _times(resolver: DependencyResolver, task: Task, start: date | str, end: date | str) -> list[datetime]:
    zone = backfill_zone(task, resolver)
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


# The one-off runs that have failed for good, and that nobody has retried. Each is work that was not done.


class Failures(NamedTuple):
    """The runs of one task that failed in one way."""

    task: Task
    error: str
    """The class of their exception or, if they had none, their reason."""
    run_ids: list[int]
    """Newest first."""
    latest: datetime
    example: str
    """How the newest one's error begins."""


def unhandled_failures(runs: QuerySet[Run], error: str | None = None) -> QuerySet[Run]:
    failed = runs.filter(state=State.FAILED, trigger=Trigger.ONE_OFF, part=None, superseded=False)
    if error is not None:
        failed = failed.filter(Q(error_class=error) | Q(error_class="", reason=error))
    same = {name: OuterRef(name) for name in ("task", "scheduled_for", "key")}
    later = Run.objects.filter(**same, attempt__gt=OuterRef("attempt"))
    return failed.exclude(reason=Reason.CANCELLED).filter(~Exists(later))


def grouped_failures(task_id: int | None = None, error: str | None = None) -> tuple[list[Failures], bool]:
    """The newest `limits.FAILURES` of them, largest group first, and whether there are more."""
    runs = unhandled_failures(
        Run.objects.all() if task_id is None else Run.objects.filter(task=task_id), error
    )
    newest = runs.order_by("-scheduled_for").values_list("pk", "task", "error_class", "reason")
    rows = list(newest[: limits.FAILURES + 1])
    groups = defaultdict[tuple[int, str], list[int]](list)
    for pk, task, error_class, reason in rows[: limits.FAILURES]:
        groups[task, error_class or reason].append(pk)

    errors = {ids[0]: name for (_task, name), ids in groups.items()}
    light: Any = Run.objects.select_related("task").only("scheduled_for", "task__name")
    found = []
    for batch in batched(list(errors)):
        for run in light.annotate(start=Left("error", 300)).filter(pk__in=batch):
            name, example = errors[run.pk], run.start.partition("\n")[0]
            found.append(Failures(run.task, name, groups[run.task_id, name], run.scheduled_for, example))
    return sorted(found, key=lambda each: (-len(each.run_ids), each.task.name)), len(rows) > limits.FAILURES


def retry_failures(run_ids: Iterable[int], *, by: str) -> list[Run]:
    """Retry those of these runs that nobody has retried meanwhile, oldest first, and return them."""
    retried = []
    for batch in batched(sorted(run_ids)):
        for run in (
            unhandled_failures(Run.objects.filter(pk__in=batch))
            .select_related("task")
            .only("task__name")
            .order_by("pk")
        ):
            with suppress(ValidationError):  # someone else was quicker
                retry(run, by=by)
                retried.append(run)
    return retried
