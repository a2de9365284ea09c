from datetime import UTC

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_sched.models import locks
from django_sched.models.database import PrimaryQuerySet
from django_sched.models.fields import InstantField


class Hold(models.Model):
    """While this table has a row, no job starts and no alert is mailed.

    A copy's hold is a second row, so that ending someone's maintenance does not end it too.
    """

    MAINTENANCE, COPY = 1, 2

    id = models.PositiveSmallIntegerField(primary_key=True, default=MAINTENANCE)
    by = models.CharField(_("held by"), max_length=254, blank=True)
    cause = models.TextField(_("cause"), blank=True)
    since = InstantField(_("since"))

    objects = PrimaryQuerySet["Hold"].as_manager()

    class Meta:
        default_permissions = ()
        permissions = [("hold_scheduler", "Can hold and release the scheduler")]

    def __str__(self) -> str:
        return self.by

    @classmethod
    def lock(cls) -> "dict[int, Hold]":
        """Read the holds, and keep others from making or ending one until the transaction ends."""
        locks.acquire("hold")
        return {hold.pk: hold for hold in locks.committed(cls.objects.all())}

    @property
    def is_copy(self) -> bool:
        """Whether a scheduler made it, because the database is a copy of another site's."""
        return self.pk == self.COPY

    def describe(self) -> str:
        """One line that says who holds scheduling, since when, and why."""
        text = _("Scheduling is on hold since %(since)s.")
        if self.by:
            text = _("Scheduling is on hold since %(since)s, by %(by)s.")
        since = self.since.astimezone(UTC).isoformat(" ", "seconds")
        return " ".join(f"{text % {'since': since, 'by': self.by}} {self.cause}".split())

    def as_dict(self) -> dict[str, str | bool]:
        return {"by": self.by, "cause": self.cause, "since": self.since.isoformat(), "is_copy": self.is_copy}
