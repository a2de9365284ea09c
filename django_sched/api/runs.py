"""Starting runs by hand. In every call, `by` is the name shown as who did it."""

from collections.abc import Iterable, Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.utils.translation import gettext as _

from django_sched.editing.scheduled import TaskRef
from django_sched.editing.writer import get_task, get_tasks
from django_sched.models import Run, Task, dependency
from django_sched.models.command import notify
from django_sched.models.database import alias, batched, utcnow, writing
from django_sched.models.fields import StorageCheck
from django_sched.models.validation import checked_kwargs
from django_sched.rules import graph
from django_sched.rules.states import Trigger
from django_sched.rules.timing import INSTANT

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
