"""The schedulers: which are alive, which code and database they know, and whether they are on hold."""

import uuid
from datetime import UTC
from typing import Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_sched import conf
from django_sched.models import locks
from django_sched.models.database import DatabaseTime, Internal, PrimaryQuerySet
from django_sched.models.fields import InstantField, NameField
from django_sched.models.locks import Lease


class CodeVersion(Internal):
    """One version of all the declarations. The ids tell in which order the versions first appeared."""

    digest = models.CharField(max_length=64, unique=True)
    # Every jobs module could be imported, and every declaration was valid.
    sound = models.BooleanField()
    # The tasks were last brought into line with this one.
    stored = models.BooleanField(default=False)

    class Meta(Internal.Meta):
        db_table = "django_sched_release"


class NodeQuerySet(PrimaryQuerySet["Node"]):
    def with_status(self) -> Self:
        """Adds `silence`, in seconds since the last heartbeat, and `leads`."""
        lease = Lease.objects.filter(
            name=Lease.SCHEDULER, holder=models.OuterRef("pk"), expires__gt=DatabaseTime()
        )
        return self.annotate(silence=DatabaseTime() - models.F("seen"), leads=models.Exists(lease))

    def alive(self) -> Self:
        return self.with_status().filter(seen__gt=DatabaseTime() - conf.get().lease.total_seconds())

    def leader(self) -> "Node | None":
        return self.with_status().filter(models.Q(leads=True)).first()


class Node(models.Model):
    """A process that can own runs: a scheduler, or a remote executor's worker while it has a run."""

    id = models.CharField(_("name"), max_length=100, primary_key=True)
    remote = models.BooleanField(default=False)
    started_at = InstantField(_("started at"))
    seen = models.FloatField()  # the last heartbeat, in DatabaseTime
    stopping = models.BooleanField(_("stopping"), default=False)
    workers = models.PositiveIntegerField(_("workers"), default=0)
    busy = models.PositiveIntegerField(_("busy workers"), default=0)
    backlog = models.PositiveIntegerField(_("backlog"), default=0)  # runs that lack only a worker
    longest_wait = models.FloatField(db_default=0, default=0)  # seconds that a run has waited for a worker
    problem = models.TextField(_("problem"), blank=True, db_default="", default="")  # why no worker starts
    # By run id, the group and lock of each job that has a limit. A job outlasts a deleted task's run.
    groups = models.JSONField(null=True, editable=False)
    code_version = models.ForeignKey(
        CodeVersion,
        models.DO_NOTHING,
        null=True,
        editable=False,
        related_name="+",
        db_constraint=False,
        db_column="release_id",
    )

    objects = NodeQuerySet.as_manager()

    class Meta:
        verbose_name = _("scheduler")
        verbose_name_plural = _("schedulers")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return self.id


class Fingerprint(Internal):
    """Salted hashes of a scheduler's SECRET_KEY and of its database's identity. A dump takes them along."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    # Made by the first scheduler, and shared by all the rows of one site.
    salt = models.CharField(max_length=32)
    key_hash = models.CharField(max_length=64)
    database_hash = models.CharField(max_length=64)
    seen = models.FloatField()  # in DatabaseTime


class Hold(models.Model):
    """While this table has a row, no job starts and no alert is sent.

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
        ordering = ["pk"]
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


class Start(Internal):
    """A job was started in a group that has a rate limit. The next leader counts it too."""

    group = NameField(max_length=100)
    at = InstantField()
