"""Why a task cannot run here."""

from copy import copy

from django.utils.translation import gettext as _

from django_sched import schedules
from django_sched.models import Task, validation


def faults(task: Task, *, has_prerequisites: bool) -> dict[str, str]:
    """The cause for each field at fault. The task is left as it is."""
    trial = copy(task)
    trial.enabled = False  # an @at that has passed is over, not broken
    validation.tidy(trial)
    found = {field: " ".join(error.messages) for field, error in validation.problems(trial, set()).items()}
    if not has_prerequisites and schedules.is_after(task.schedule):
        found["after"] = _("%s is an @after task, so it needs a prerequisite.") % task.name
    return found
