"""Retrying a run by hand."""

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched.api import plans
from django_sched.api.plans import Plan, PlanBuilder
from django_sched.api.runs import RunRef, check_by, get_run, insert
from django_sched.models import Run, Task
from django_sched.models.command import notify
from django_sched.models.database import utcnow, writing
from django_sched.rules.states import NEVER_RAN, Reason, State, Trigger
from django_sched.text.results import Marker, recognised


def retry(
    run: RunRef, downstream: bool = True, rerun: bool = False, *, upstream: bool = False, by: str = ""
) -> Run:
    """Make a new attempt at this run's occurrence and, with `downstream`, at the runs that it held back.

    `rerun` repeats completed runs: this one, and those that used it. `upstream` also makes missing inputs.
    """
    check_by(by)
    with writing():
        new, plan = _plan(get_run(run), downstream, rerun, upstream, by)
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
    if last.trigger == Trigger.ONE_OFF and not last.due_at and last.scheduled_for > utcnow():
        raise ValidationError(_("This run was cancelled before its time. Schedule a new one instead."))


def _unfinished(run: Run) -> ValidationError:
    return ValidationError(_("Attempt %d at this occurrence has not ended yet.") % run.attempt)
