"""Starting and cancelling runs. In every call, `by` is the name shown as who did it."""

from collections.abc import Iterable, Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_sched import actions, schedules
from django_sched.actions.tasks import result_lookup
from django_sched.editing.scheduled import TaskRef
from django_sched.editing.writer import get_task, get_tasks
from django_sched.engine import recorder
from django_sched.models import Run, Task, dependency, locks
from django_sched.models.command import notify
from django_sched.models.database import alias, batched, utcnow, writing
from django_sched.models.fields import StorageCheck
from django_sched.models.validation import check_call, checked_json
from django_sched.rules import graph
from django_sched.rules.locks import fill
from django_sched.rules.states import UNFINISHED, State, Trigger
from django_sched.rules.timing import INSTANT, READ_AHEAD
from django_sched.services.reporting import report

RunRef = Run | int | str
"""A run or its id, or the id of a `TaskResult`."""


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
        return _start([get_task(task)], kwargs, ignore_prerequisites=ignore_prerequisites, requested_by=by)[0]


def run_many(tasks: Iterable[TaskRef], *, ignore_prerequisites: bool = False, by: str = "") -> list[Run]:
    """Run tasks now as one occurrence: each runs once, after those among them that it depends on."""
    check_by(by)
    with writing():
        chosen = {task.pk: task for task in get_tasks(tasks)}
        # The scheduler must see a dependent's run before it would make one to follow the prerequisite's.
        dependents = graph.of((prerequisite, task) for task, prerequisite in dependency.downstream(chosen))
        order = dict.fromkeys([*graph.in_order(dict.fromkeys(chosen, ()) | dependents), *chosen])
        dependents_first = [chosen[pk] for pk in order if pk in chosen]
        return _start(dependents_first, None, ignore_prerequisites=ignore_prerequisites, requested_by=by)[
            ::-1
        ]


def _start(tasks: list[Task], kwargs: Mapping[str, Any] | None, **fields: Any) -> list[Run]:
    at, fields = utcnow(), fields | {"trigger": Trigger.MANUAL.value, "is_manual": True, "by_hand": True}
    calls = {task: fields | _manual_fields(task, kwargs) for task in tasks}
    # The instant can be taken if the clock is frozen or coarse.
    while not insert([Run(task=task, scheduled_for=at, **calls[task]) for task in tasks]):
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


def cancel_runs(runs: QuerySet[Run], *, by: str = "", error: str = "", only_pending: bool = False) -> int:
    """Cancel these runs, and the parts of the steps among them. Returns how many this call changed."""
    check_by(by)
    with writing():
        unfinished = runs.filter(state__in=UNFINISHED, cancel_requested=False)
        ids = sorted(unfinished.values_list("pk", flat=True))
        return sum(_cancel(batch, by, error, only_pending) for batch in batched(ids))


def _cancel(ids: list[int], by: str, error: str, only_pending: bool) -> int:
    unfinished = Run.objects.filter(pk__in=ids, finished_at=None, cancel_requested=False).order_by("pk")
    if only_pending:  # one may have started since it was chosen
        unfinished = unfinished.filter(started_at=None)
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
        if last.woken_call is not None and last.woken_call >= call:
            return False
        wakes = [*(last.wakes or [])[-1:], {"call": call, "value": value, "by": by}]
        now = utcnow()
        times = {"due_at": now, "ready_at": now} if last.is_snoozed else {}
        Run.objects.filter(pk=last.pk).update(wakes=wakes, woken_call=call, **times)
        notify(runs=[last.pk] if times else [])
    return True


def get_run(run: RunRef) -> Run:
    """The stored run. For the id of a `TaskResult`, its latest attempt."""
    try:
        if lookup := result_lookup(run):
            return Run.objects.filter(**lookup).latest("attempt")
        return Run.objects.get(pk=run.pk if isinstance(run, Run) else run)
    except (Run.DoesNotExist, TypeError, ValueError):
        raise Run.DoesNotExist(_("There is no run %r.") % (run,)) from None


def call_fields(
    task: Task, args: Any, kwargs: Any, *, key: str = "", fans_out: bool | None = None, enqueued: bool = False
) -> dict[str, Any]:
    """Check a call of the task's job, and return the fields of a run that makes it.

    `args` take the place of the task's, and `kwargs` are laid over them. A run that was `enqueued` through
    `django.tasks` gets none of the task's.
    """
    field = "args"
    try:
        own_args = None if args is None else checked_json(args, list)
        check_storable(own_args)
        field = "kwargs"
        own_kwargs = {} if kwargs is None else checked_json(kwargs, dict)
        check_storable(own_kwargs)
        args, kwargs = task.args if own_args is None else own_args, own_kwargs
        if task.kwargs and not enqueued:
            kwargs = checked_json(task.kwargs | own_kwargs, dict)
        field = "kwargs" if own_args is None else "args"
        action = actions.resolve(task.action, enqueued=enqueued)
        check_call(action, args, kwargs, fans_out=bool(task.for_each) if fans_out is None else fans_out)
        field = "lock"
        # A step's parts get their locks from their items.
        has_lock = task.lock and not (task.for_each if fans_out is None else fans_out)
        lock = fill(task.lock, action.named_arguments(args, kwargs), key) if has_lock else ""
    except ValidationError as error:
        is_about_kwargs = field == "args" and getattr(error, "code", None) == "kwargs"
        raise ValidationError({"kwargs" if is_about_kwargs else field: error.messages}) from None
    return {
        "args": own_args,
        "own_args": own_args,
        "kwargs": kwargs,
        "own_kwargs": own_kwargs or None,
        "lock": lock,
    }


def _manual_fields(task: Task, kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Only a `@manual` task may lack a value. Any other that is broken gets a run that says why."""
    if kwargs is None:
        try:
            actions.resolve(task.action)
        except ValidationError:
            return {}
        if schedules.kind_of(task.schedule) != "manual":
            return {}
    return call_fields(task, None, kwargs)


def check_by(by: str) -> None:
    try:
        Run._meta.get_field("requested_by").clean(by, None)
        check_storable(by)
    except ValidationError as error:
        raise ValidationError({"by": error}) from None


def check_storable(value: Any) -> None:
    if value and (problem := StorageCheck().problem(value)):
        raise ValidationError(problem)
