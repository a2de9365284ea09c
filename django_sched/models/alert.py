"""Trouble with a task: what people are to be told, and the tasks that the scheduler has set aside."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_sched.models.database import Internal, Readable
from django_sched.models.fields import InstantField
from django_sched.models.task import Task


class Alert(Internal):
    """One streak of trouble of one task, for one channel, from its start until its end has been sent."""

    MAIL = ""

    class Kind(models.TextChoices):
        FAILED = "failed", _("Failed")
        STUCK = "stuck", _("Stuck")
        # A run with arguments of its own. Nothing can recover from that, so it is never `ongoing`.
        RUN_FAILED = "run_failed", _("One run failed")
        # An occurrence has missed its deadline. It is never `ongoing` either.
        LATE = "late", _("Late")

    STREAKS = (Kind.FAILED, Kind.STUCK)

    task = models.ForeignKey(Task, models.CASCADE, related_name="+", db_index=False, db_constraint=False)
    kind = models.CharField(max_length=10, choices=Kind)
    # `MAIL`, or the key of one of the URLs. The URLs themselves are secret.
    channel = models.CharField(max_length=16, blank=True, default=MAIL, db_default=MAIL)
    text = models.TextField()
    # True, then NULL once the task has recovered: a unique key ignores NULL on every database.
    ongoing = models.BooleanField(null=True, default=True)
    # The streak's latest failure. A run that completes after it ends the streak.
    failed_at = InstantField(null=True)
    # Whether its channel has been told of its start.
    mailed = models.BooleanField(default=False)
    # The scheduler that is sending it now, and until when, in DatabaseTime.
    claim = models.CharField(max_length=32, blank=True)
    claimed_until = models.FloatField(default=0)

    details = ""
    """Of a new alert: what only mail may add to its text, such as a traceback."""

    class Meta(Internal.Meta):
        constraints = [
            models.UniqueConstraint(fields=["task", "kind", "channel", "ongoing"], name="sched_alert_once")
        ]

    @property
    def is_streak(self) -> bool:
        """Whether a recovery can end it."""
        return self.kind in self.STREAKS


class AlertCandidate(Internal):
    """A run that failed or was skipped for an overlap, until the alert service has looked at it."""

    # Not foreign keys, so that deleting a task or its runs locks nothing here.
    run_id = models.BigIntegerField(primary_key=True)
    task_id = models.BigIntegerField(db_index=True)


class DeadlineState(Internal):
    """How far a task's occurrences have been held against its deadline."""

    task = models.OneToOneField(
        Task, models.CASCADE, primary_key=True, related_name="deadline_state", db_constraint=False
    )
    judged_until = InstantField()
    # The latest occurrence that was late, until a later one completes in time.
    late_for = InstantField(null=True)


class SetAside(Internal, Readable):
    """A task whose rows the scheduler cannot read or write. It is tried again, apart from the others."""

    # Deleting the task must not lock this row, because that lock may be the very cause.
    task = models.OneToOneField(
        Task, models.DO_NOTHING, primary_key=True, related_name="set_aside", db_constraint=False
    )
    cause = models.TextField(_("cause"))
    since = InstantField(_("set aside since"))
