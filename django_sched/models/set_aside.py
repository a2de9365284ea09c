from django.db import models
from django.utils.translation import gettext_lazy as _

from django_sched.models.database import PrimaryQuerySet, Readable
from django_sched.models.fields import InstantField
from django_sched.models.task import Task


class SetAside(Readable):
    """A task whose rows the scheduler cannot read or write. It is tried again, apart from the others."""

    # Deleting the task must not lock this row, because that lock may be the very cause.
    task = models.OneToOneField(
        Task, models.DO_NOTHING, primary_key=True, related_name="set_aside", db_constraint=False
    )
    cause = models.TextField(_("cause"))
    since = InstantField(_("set aside since"))

    objects = PrimaryQuerySet["SetAside"].as_manager()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.task_id}: {self.cause}"
