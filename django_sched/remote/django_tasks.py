"""`django.tasks`, or its backport before Django 6: the task that its workers run, and how it is sent."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import django
from django.core.exceptions import ImproperlyConfigured
from django.utils.translation import gettext as _

from django_sched.remote.receiver import receive

library: Any = import_module("django.tasks" if django.VERSION >= (6, 0) else "django_tasks")

WITHOUT_WORKERS = {
    f"{package}.backends.{name}"
    for package in ("django.tasks", "django_tasks")
    for name in ("immediate", "dummy")
}


def _task(function: Callable[..., None]) -> Any:
    """A task must name a back end and a queue that exist. These are replaced in each message."""
    backend = library.task_backends[next(iter(library.task_backends))]
    return library.task(function, backend=backend.alias, queue_name=min(backend.queues, default="default"))


@_task
def run(run_id: int | None = None, executor: str = "") -> None:
    receive(run_id, executor)


class TasksBackend:
    def __init__(self, alias: str = "default", queue: str = "default") -> None:
        if alias not in list(library.task_backends):
            raise ImproperlyConfigured(_("The TASKS setting has no entry %r.") % alias)
        kind = type(library.task_backends[alias])
        if any(base.__module__ in WITHOUT_WORKERS for base in kind.__mro__):
            raise ImproperlyConfigured(
                _('TASKS["%(alias)s"] uses %(kind)s, which has no workers to run the jobs.')
                % {"alias": alias, "kind": kind.__name__}
            )
        if any(base.__module__ == "django_sched.backend" for base in kind.__mro__):
            raise ImproperlyConfigured(
                _('TASKS["%s"] is this scheduler, which cannot send runs to itself. Name another ALIAS.')
                % alias
            )
        self.task = run.using(backend=alias, queue_name=queue)

    def connect(self) -> AbstractContextManager[Callable[[str], object]]:
        return nullcontext(lambda executor: self.task.enqueue(executor=executor))
