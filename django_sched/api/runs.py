"""Starting and cancelling runs. In every call, `by` is the name shown as who did it."""

from collections.abc import Iterable, Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_sched.editing.scheduled import TaskRef
from django_sched.editing.writer import get_task, get_tasks
from django_sched.engine import recorder
from django_sched.models import Run, Task, dependency, locks
from django_sched.models.command import notify
from django_sched.models.database import alias, batched, utcnow, writing
from django_sched.models.fields import StorageCheck
from django_sched.models.validation import checked_json, checked_kwargs
from django_sched.rules import graph
from django_sched.rules.states import UNFINISHED, State, Trigger
from django_sched.rules.timing import INSTANT, READ_AHEAD
from django_sched.services.reporting import report

RunRef = Run | int


def run_now(
    task: TaskRef,
    kwargs: Mapping[str, Any] | None = None,
    *,
    ignore_prerequisites: bool = False,
    by: str = "",
) -> Run:
    """Make an extra run at this instant, also of a paused task. `kwargs` are laid over the task's."""
    check_by(by)
    with writing():
        task = get_task(task)
        arguments = own_arguments(task, kwargs)
        return _start([task], ignore_prerequisites=ignore_prerequisites, requested_by=by, **arguments)[0]


def run_many(tasks: Iterable[TaskRef], *, ignore_prerequisites: bool = False, by: str = "") -> list[Run]:
    """Run tasks now as one occurrence: each runs once, after those among them that it depends on."""
    check_by(by)
    with writing():
        chosen = {task.pk: task for task in get_tasks(tasks)}
        # The scheduler must see a dependent's run before it would make one to follow the prerequisite's.
        dependents = graph.of((prerequisite, task) for task, prerequisite in dependency.downstream(chosen))
        order = dict.fromkeys([*graph.in_order(dict.fromkeys(chosen, ()) | dependents), *chosen])
        dependents_first = [chosen[pk] for pk in order if pk in chosen]
        return _start(dependents_first, ignore_prerequisites=ignore_prerequisites, requested_by=by)[::-1]


def _start(tasks: list[Task], **fields: Any) -> list[Run]:
    at, fields = utcnow(), fields | {"trigger": Trigger.MANUAL.value, "is_manual": True, "by_hand": True}
    # The instant can be taken if the clock is frozen or coarse.
    while not insert([Run(task=task, scheduled_for=at, **fields) for task in tasks]):
        at += INSTANT
    stored = Run.objects.occurrences().filter(scheduled_for=at)  # read again, because MySQL returns no ids
    runs = {run.task_id: run for batch in batched(tasks) for run in stored.filter(task__in=batch)}
    notify(runs=sorted(run.pk for run in runs.values()))
    return [runs[task.pk] for task in tasks]


def insert(runs: list[Run]) -> bool:
    """Store all of these runs or, if one of them exists already, none."""
    try:
        with transaction.atomic(alias()):
            Run.objects.bulk_create(runs, 1_000)
    except IntegrityError as error:
        if "scheduled_for" not in str(error) and "sched_run_unique" not in str(error):
            raise
        return False
    return True


def cancel(run: RunRef, *, by: str = "") -> Run:
    """End a pending run now, or have a running one stopped. A run that has ended is left as it is."""
    run = get_run(run)
    cancel_runs(Run.objects.filter(pk=run.pk), by=by)
    run.refresh_from_db()
    return run


def cancel_runs(runs: QuerySet[Run], *, by: str = "", error: str = "") -> int:
    """Cancel these runs, and the parts of the steps among them. Returns how many this call changed."""
    check_by(by)
    with writing():
        unfinished = runs.filter(state__in=UNFINISHED, cancel_requested=False)
        ids = sorted(unfinished.values_list("pk", flat=True))
        return sum(_cancel(batch, by, error) for batch in batched(ids))


def _cancel(ids: list[int], by: str, error: str) -> int:
    unfinished = Run.objects.filter(pk__in=ids, finished_at=None, cancel_requested=False).order_by("pk")
    runs = list(locks.for_update(unfinished.only("task", "scheduled_for", "key", "state", "parts", "due_at")))
    pending, now = [run for run in runs if run.state == State.PENDING], utcnow()
    Run.objects.filter(pk__in=[run.pk for run in runs]).update(cancel_requested=True, cancelled_by=by)
    events = recorder.cancel_pending(pending, error or _("Cancelled before it started."), now)
    notify(runs=[run.pk for run in runs if run.due_at or run.scheduled_for <= now + READ_AHEAD])
    transaction.on_commit(lambda: report(events), using=alias(), robust=True)
    for step in runs:
        if step.parts:
            cancel_runs(step.part_runs(), by=by, error=error)
    return len(runs)


def wake(run: RunRef, value: Any = None, *, by: str = "") -> bool:
    """End the run's snooze now, or its next one at once. The job then finds `value` in `current_run().woken`.

    Returns False, and does nothing, if the run has ended or the job has yet to get an earlier wake.
    """
    check_by(by)
    try:
        [value] = checked_json([value], list)
        check_storable(value)
    except ValidationError as error:
        raise ValidationError({"value": error.messages}) from None
    with writing():
        attempts = get_run(run).attempts()
        last = locks.for_update(attempts).last()
        if last and last.has_ended:  # a retry may have been stored while this waited for the lock
            last = locks.for_update(attempts).last()
        if not last or last.has_ended or last.cancel_requested:
            return False
        if last.part is None and last.task.dependencies.filter(for_each=True).exists():
            raise ValidationError(_("A fan-out's step calls no job. Wake one of its parts."))
        call = last.snoozes + 1 if last.state == State.RUNNING else last.snoozes
        if last.woken_call == call:
            return False
        wakes = [*(last.wakes or [])[-1:], {"call": call, "value": value, "by": by}]
        now = utcnow()
        times = {"due_at": now, "ready_at": now} if last.is_snoozed else {}
        Run.objects.filter(pk=last.pk).update(wakes=wakes, woken_call=call, **times)
        notify(runs=[last.pk] if times else [])
    return True


def get_run(run: RunRef) -> Run:
    try:
        return Run.objects.get(pk=run.pk if isinstance(run, Run) else run)
    except (Run.DoesNotExist, TypeError, ValueError):
        raise Run.DoesNotExist(_("There is no run %r.") % (run,)) from None


def own_arguments(
    task: Task, kwargs: Mapping[str, Any] | None, fans_out: bool | None = None
) -> dict[str, Any]:
    """The fields of a run that has these keyword arguments of its own. They are checked like the task's."""
    if kwargs is None:
        return {}
    try:
        own = checked_kwargs(task, kwargs, fans_out)
        check_storable(own)
    except ValidationError as error:
        raise ValidationError({"kwargs": error.messages}) from None
    return {"own_kwargs": own or None, "kwargs": task.kwargs | own}


def check_by(by: str) -> None:
    try:
        Run._meta.get_field("requested_by").clean(by, None)
        check_storable(by)
    except ValidationError as error:
        raise ValidationError({"by": error}) from None


def check_storable(value: Any) -> None:
    if value and (problem := StorageCheck().problem(value)):
        raise ValidationError(problem)
