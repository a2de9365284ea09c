"""The back end for `django.tasks` and for its backport. An enqueued task is a one-off run."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

import django
from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ValidationError
from django.utils.module_loading import import_string
from django.utils.translation import gettext as _

from django_sched import actions, conf
from django_sched.actions import tasks

PACKAGES = ("django.tasks", "django_tasks") if django.VERSION >= (6, 0) else ("django_tasks",)

BaseTaskBackend: Any = (
    object if TYPE_CHECKING else import_module(f"{PACKAGES[0]}.backends.base").BaseTaskBackend
)


class SchedBackend(BaseTaskBackend):  # type: ignore[misc]
    """`@task` makes one as its module is imported, so the models are imported late."""

    supports_defer = supports_async_task = supports_priority = supports_get_result = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        executors = conf.read(getattr(settings, "SCHED", {}))[0].executor_names
        super().__init__(alias, {"QUEUES": executors, **params})
        self._other_executors = set(executors) - {conf.LOCAL_EXECUTOR}

    @cached_property
    def _library(self) -> Any:
        """The package that made this instance. Both read the one `TASKS` setting."""
        loaded = [tasks.library(package) for package in PACKAGES if package in sys.modules]
        return next((each for each in loaded if self in each.task_backends.all(True)), loaded[0])

    @property
    def task_class(self) -> Any:
        return self._library.base.Task

    def validate_task(self, task: Any) -> None:
        tasks.library_of(task).BaseTaskBackend.validate_task(self, task)  # for that package's exception

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        from django_sched.api import one_offs
        from django_sched.models.database import utcnow

        self.validate_task(task)
        library, now = tasks.library_of(task), utcnow()
        args, kwargs = library.normalize_json(args), library.normalize_json(kwargs)
        run = one_offs.enqueue(
            task,
            task.run_after,
            args=args,
            kwargs=kwargs,
            priority=int(task.priority) or None,
            executor=task.queue_name if task.queue_name in self._other_executors else "",
            enqueued=tasks.options_of(task, now) | {"backend": self.alias},
        )
        result = tasks.task_result(
            task, tasks.result_id(run.task_id, run.scheduled_for, run.key), now, args, kwargs
        )
        library.signals.task_enqueued.send_robust(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        from django_sched.models import Run

        attempts = []
        if lookup := tasks.result_lookup(result_id):
            runs = Run.objects.filter(**lookup)
            attempts = list(runs.select_related("task").defer("output").order_by("attempt"))
        if not attempts:
            raise self._library.exceptions.TaskResultDoesNotExist(result_id)
        run: Any = attempts[-1]
        try:
            target = import_string(actions.resolve(run.task.action, enqueued=True).path)
        except ValidationError as error:
            raise self._library.exceptions.TaskResultDoesNotExist(result_id) from error
        task, enqueued_at = (
            tasks.as_enqueued(target, run.enqueued),
            datetime.fromisoformat(run.enqueued["at"]),
        )
        return tasks.task_result(task, result_id, enqueued_at, run.own_args or [], run.own_kwargs, attempts)

    def check(self, **kwargs: Any) -> Iterator[checks.CheckMessage]:
        if not apps.is_installed("django_sched"):
            text = _('TASKS["%s"] needs "django_sched" in INSTALLED_APPS.') % self.alias
            yield checks.Error(text, id="django_sched.E040")
