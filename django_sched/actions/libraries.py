"""Tasks of Celery and `django.tasks`, recognised without importing either."""

import sys
import uuid
from types import ModuleType
from typing import Any

from django.utils import timezone

from django_sched.runtime.context import current_run


def _library(target: object, *names: str) -> ModuleType | None:
    modules = (sys.modules.get(name) for name in names)
    return next((module for module in modules if module and isinstance(target, module.Task)), None)


def tasks_library(target: object) -> ModuleType | None:
    """The module that defines the class of this `django.tasks` task, built in or backported."""
    return _library(target, "django.tasks.base", "django_tasks.base")


def is_celery_task(target: object) -> bool:
    return bool(_library(target, "celery.app.task"))


def function_of(target: Any) -> Any:
    """The function that a task was made from; anything else as it is."""
    if tasks_library(target):
        return target.func
    if is_celery_task(target):
        return target.run
    return target


def task_context(library: ModuleType, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a back end would pass to a task that `takes_context`."""
    now, run = timezone.now(), current_run()
    result = library.TaskResult(
        task=task,
        id=str(uuid.uuid4()),
        status=library.TaskResultStatus.RUNNING,
        enqueued_at=now,
        started_at=now,
        finished_at=None,
        last_attempted_at=now,
        args=list(args),
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=["django_sched"] * (run.attempt if run else 1),  # their number is the attempt
    )
    return library.TaskContext(task_result=result)
