"""The public calls. Each works whether or not a scheduler is running."""

from django_sched.api.declaring import scheduled
from django_sched.api.runs import backfill, backfill_times, cancel, retry, run_now
from django_sched.api.tasks import (
    Wait,
    add,
    add_many,
    get_task,
    list_tasks,
    remove,
    remove_all,
    resume,
    resume_all,
    upcoming,
)
from django_sched.context import current_run
from django_sched.engine.scheduler import Scheduler

__all__ = [
    "Scheduler",
    "Wait",
    "add",
    "add_many",
    "backfill",
    "backfill_times",
    "cancel",
    "current_run",
    "get_task",
    "list_tasks",
    "remove",
    "remove_all",
    "resume",
    "resume_all",
    "retry",
    "run_now",
    "scheduled",
    "upcoming",
]
