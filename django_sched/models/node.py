from typing import Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_sched import conf
from django_sched.models.database import DatabaseTime, PrimaryQuerySet
from django_sched.models.fields import InstantField
from django_sched.models.release import Release


class Lease(models.Model):
    """The row that the leading scheduler holds, and the row that edits of the graph queue on."""

    SCHEDULER = "scheduler"
    GRAPH = "graph"

    name = models.CharField(max_length=20, primary_key=True)
    holder = models.CharField(max_length=100, blank=True)
    expires = models.FloatField(default=0)  # in DatabaseTime
    # How many transactions its holder has committed. A database that has fewer has forgotten some.
    commits = models.BigIntegerField(default=0, db_default=0)

    objects = PrimaryQuerySet["Lease"].as_manager()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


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
    # By run id, the limited group of each job that it runs. A job outlasts the row of a deleted task's run.
    groups = models.JSONField(null=True, editable=False)
    release = models.ForeignKey(
        Release, models.DO_NOTHING, null=True, editable=False, related_name="+", db_constraint=False
    )

    objects = NodeQuerySet.as_manager()

    class Meta:
        verbose_name = _("scheduler")
        verbose_name_plural = _("schedulers")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return self.id
