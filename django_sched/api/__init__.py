"""The public calls. Each works whether or not a scheduler is running.

A jobs module may import this one before Django is set up, as in a job's own process pool. So the calls that
need models are imported when they are first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from django.apps import apps

from django_sched.editing.scheduled import Wait, scheduled
from django_sched.runtime.context import Skip, Snooze, current_run
from django_sched.text.results import ResultNotStored

_MODULES = {
    "django_sched.api.one_offs": "cancel_pending enqueue_many run_at",
    "django_sched.api.reprocessing": "backfill backfill_times plan_retry retry",
    "django_sched.api.runs": "cancel get_run run_many run_now wake",
    "django_sched.api.scheduler": "Scheduler",
    "django_sched.api.tasks": (
        "add add_calendar add_many delete list_tasks remove remove_all resume resume_all upcoming"
    ),
    "django_sched.editing.writer": "get_task",
    "django_sched.services.holds": "hold release",
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names.split()}

if TYPE_CHECKING:
    from django_sched.api.one_offs import cancel_pending, enqueue_many, run_at
    from django_sched.api.reprocessing import backfill, backfill_times, plan_retry, retry
    from django_sched.api.runs import cancel, get_run, run_many, run_now, wake
    from django_sched.api.scheduler import Scheduler
    from django_sched.api.tasks import (
        add,
        add_calendar,
        add_many,
        delete,
        list_tasks,
        remove,
        remove_all,
        resume,
        resume_all,
        upcoming,
    )
    from django_sched.editing.writer import get_task
    from django_sched.services.holds import hold, release
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if apps.models_ready or name == "Scheduler":
            return _load(name)
        return lambda *args, **kwargs: _load(name)(*args, **kwargs)  # `from django_sched.api import add`

    def __dir__() -> list[str]:
        return __all__


def _load(name: str) -> Any:
    globals()[name] = value = getattr(import_module(_MODULE_OF[name]), name)
    return value


__all__ = [
    "ResultNotStored",
    "Scheduler",
    "Skip",
    "Snooze",
    "Wait",
    "add",
    "add_calendar",
    "add_many",
    "backfill",
    "backfill_times",
    "cancel",
    "cancel_pending",
    "current_run",
    "delete",
    "enqueue_many",
    "get_run",
    "get_task",
    "hold",
    "list_tasks",
    "plan_retry",
    "release",
    "remove",
    "remove_all",
    "resume",
    "resume_all",
    "retry",
    "run_at",
    "run_many",
    "run_now",
    "scheduled",
    "upcoming",
    "wake",
]
