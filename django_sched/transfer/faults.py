"""Why a task cannot run here."""

from copy import copy

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import schedules
from django_sched.models import Task


def faults(task: Task, *, has_prerequisites: bool) -> dict[str, str]:
    """The cause for each field at fault. The task is left as it is."""
    trial = copy(task)
    trial.enabled = False  # an @at that has passed is over, not broken
    found = {}
    try:
        trial.clean_fields()
    except ValidationError as error:
        found = {field: " ".join(texts) for field, texts in error.message_dict.items()}
    if not has_prerequisites and schedules.is_after(task.schedule):
        found["after"] = _("%s is an @after task, so it needs a prerequisite.") % task.name
    return found
