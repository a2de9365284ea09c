from datetime import datetime
from typing import Any, Self

from django.db import models
from django.db.models.functions import Coalesce, Concat, RowNumber
from django.db.models.lookups import Exact
from django.utils.translation import gettext_lazy as _

from django_sched import limits
from django_sched.models.database import Internal, PrimaryQuerySet, utcnow
from django_sched.models.fields import InstantField, NameField, SparseIndex
from django_sched.models.task import Task
from django_sched.rules.rows import lane_name
from django_sched.rules.states import (
    CAUSED_BY_PREREQUISITE,
    NEVER_RAN,
    UNFINISHED,
    Reason,
    State,
    Trigger,
    WaitingFor,
)
from django_sched.rules.timing import CLOCK_TOLERANCE, INSTANT
from django_sched.text.results import Marker, ResultNotStored, recognised

DEEPEST_CAUSE = 50


def initially(value: Any) -> dict[str, Any]:
    """A default that the database knows too, so that the engine's inserts can leave the column out."""
    return {"default": value, "db_default": value}


class ResultField(models.JSONField):
    """`run.result` raises for a marker. Like a foreign key, it has a second attribute with the raw value."""

    def get_attname(self) -> str:
        return "stored_result"

    def get_attname_column(self) -> tuple[str, str]:
        return self.get_attname(), self.name

    def contribute_to_class(self, cls: type[models.Model], name: str, private_only: bool = False) -> None:
        super().contribute_to_class(cls, name, private_only)
        setattr(cls, name, property(self._read, self._write))

    def _read(self, run: "Run") -> Any:
        if isinstance(value := recognised(run.stored_result), Marker):
            raise ResultNotStored(run.pk, value)
        return value

    def _write(self, run: "Run", value: Any) -> None:
        run.stored_result = value

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        return recognised(super().from_db_value(value, expression, connection))

    def get_prep_value(self, value: Any) -> Any:
        return value.text if isinstance(value, Marker) else value

    def value_from_object(self, obj: Any) -> Any:
        return self.get_prep_value(obj.stored_result)

    def deconstruct(self) -> Any:
        """To migrations it is a plain `JSONField`, so they see what is stored."""
        name, _path, args, kwargs = super().deconstruct()
        return name, "django.db.models.JSONField", args, kwargs


class IsEmptyKey(Exact):
    """`key = ''`. PostgreSQL gets it twice, once in a form that only the index of keys answers.

    Otherwise it may look for a task's last occurrence behind all of its one-off runs.
    """

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        column, _none = self.process_lhs(compiler, connection)
        return f"({column} = '' AND {column} ~<=~ '')", ()


class RunQuerySet(PrimaryQuerySet["Run"]):
    """A run is scheduled, manual or one-off. In a fan-out, it is also either a step or one of its parts."""

    def scheduled(self) -> Self:
        """The runs for their tasks' fire times, backfilled ones included."""
        return self.occurrences().filter(is_manual=False)

    def occurrences(self) -> Self:
        """The scheduled runs and the manual ones: those that their task and time alone identify."""
        return self.filter(key="")

    def steps(self) -> Self:
        return self.filter(parts__isnull=False)

    def parts_of(self, step_key: str) -> Self:
        """The parts whose keys begin with this step's. SQLite ignores case, so it may find a few more."""
        return self.filter(part__isnull=False, key__startswith=f"{step_key}[")

    def without_parts(self) -> Self:
        return self.filter(part=None)

    def with_own_arguments(self) -> Self:
        """The runs that speak only for themselves."""
        return self.exclude(key="", own_kwargs__isnull=True)

    def without_own_arguments(self) -> Self:
        return self.occurrences().filter(own_kwargs__isnull=True)

    def so_far(self) -> Self:
        """Without the one-off runs whose time has not come. An index skips them, however many they are."""
        now = utcnow()
        # The margin keeps the runs that were made by a machine whose clock is a little ahead.
        recent = self.filter(scheduled_for__lte=now + CLOCK_TOLERANCE)
        return recent.exclude(trigger=Trigger.ONE_OFF, scheduled_for__gt=now, due_at=None)

    def history(self) -> Self:
        """The runs that show how a task is doing: no parts, and no one-off runs that never came due."""
        whole = self.so_far().without_parts()
        return whole.exclude(trigger=Trigger.ONE_OFF, reason=Reason.CANCELLED, due_at=None)

    def unfinished(self) -> Self:
        return self.filter(state__in=UNFINISHED)

    def taken_up(self) -> Self:
        """The pending runs that are in no lane, because a scheduler has them in its memory. Take a slice."""
        # In the order of the lanes' index, or PostgreSQL would expect many and read the whole table.
        return self.filter(state=State.PENDING, lane="").order_by("ready_at", "pk")

    def ended(self) -> Self:
        return self.filter(finished_at__isnull=False)

    def completed(self) -> Self:
        # Not by `state`, whose index would tempt the database to walk other tasks' runs.
        return self.ended().filter(reason="")

    def newest_first(self) -> Self:
        """For the runs of one task, this is the order of an index. In a subquery, MySQL needs it in full."""
        return self.order_by("-task_id", "-scheduled_for", "-key", "-attempt")

    def root_cause(self, run_id: int | None) -> "Run | None":
        """From this run, go upstream to where the trouble began. It stops short of one that was retried."""
        columns = ("task__name", "scheduled_for", "key", "attempt", "state", "reason", "cause_run_id")
        runs, found = self.select_related("task").only(*columns), None
        for _level in range(DEEPEST_CAUSE):
            run = runs.filter(pk=run_id).first() if run_id else None
            if not run or (run.state != State.FAILED and run.reason not in NEVER_RAN):
                break
            if run.attempts().filter(attempt__gt=run.attempt).exists():
                break
            found, run_id = run, run.cause_run_id if run.reason in CAUSED_BY_PREREQUISITE else None
        return found

    def latest_outcome(self, column: str, *, by_end: bool = False) -> Coalesce:
        """For a queryset of tasks: a column, never null, of the run among these that gives each its state.

        Skipped runs do not count. A run with arguments of its own counts only if the task has no other kind:
        the newest one or, `by_end`, the last to end.
        """
        runs = self.history().filter(task=models.OuterRef("pk")).exclude(state=State.SKIPPED).newest_first()
        others = runs.ended().order_by("-task_id", "-finished_at") if by_end else runs
        plain = runs.filter(IsEmptyKey(models.F("key"), ""), own_kwargs__isnull=True)
        # These all have the same key, but MariaDB would sort them if the order named it.
        plain = plain.order_by("-task_id", "-scheduled_for", "-attempt")
        return Coalesce(*(models.Subquery(some.values(column)[:1]) for some in (plain, others)))


class Run(models.Model):
    """One attempt at one occurrence of a task, or one stretch of occurrences that were skipped."""

    task = models.ForeignKey(
        Task, models.CASCADE, related_name="runs", verbose_name=_("task"), db_index=False, db_constraint=False
    )
    scheduled_for = InstantField(_("scheduled for"), db_index=True)
    # Tells apart the runs of one time: empty for an occurrence, set for one-off runs and for parts.
    key = NameField(_("key"), max_length=limits.KEY_LENGTH + 10, blank=True, **initially(""))
    attempt = models.PositiveIntegerField(_("attempt"), default=1)
    trigger = models.CharField(_("trigger"), max_length=10, choices=Trigger, default=Trigger.SCHEDULE.value)
    # It lies outside the schedule: a person started it, or it follows a run that does. Retries keep this.
    is_manual = models.BooleanField(**initially(False))
    # Where the period begins that it stands for. Empty if there is none, or the run is older than this field.
    interval_start = InstantField(null=True, blank=True)
    state = models.CharField(_("state"), max_length=10, choices=State, default=State.PENDING.value)
    reason = models.CharField(_("reason"), max_length=20, choices=Reason, blank=True, **initially(""))
    # What the job was called with. Empty until it starts, unless the run has arguments of its own.
    args = models.JSONField(_("arguments"), null=True, blank=True)
    kwargs = models.JSONField(_("keyword arguments"), null=True, blank=True)
    # Keyword arguments that are laid over the task's when the job starts. Retries keep them.
    # A run that has any speaks only for itself, and so do those that follow it, which have an empty dict.
    own_kwargs = models.JSONField(null=True, blank=True)
    # Positional arguments that take the place of the task's.
    own_args = models.JSONField(null=True, blank=True)
    # If these two are empty, the task's apply.
    priority = models.IntegerField(_("priority"), null=True, blank=True)
    executor = models.CharField(_("executor"), max_length=100, blank=True, **initially(""))
    # Runs with the same lock go one at a time.
    lock = NameField(_("lock"), max_length=200, blank=True, **initially(""))
    # A pending run in a lane is only a row, until the scheduler has room for it and `ready_at` has come.
    # Without a lane, it is in the scheduler's memory. See `rules.rows.lane_name`.
    lane = NameField(max_length=220, blank=True, **initially(""))
    ready_at = InstantField(null=True, blank=True)
    # Its key was used again or cancelled while it ran, so it is neither retried nor snoozed.
    superseded = models.BooleanField(**initially(False))
    # For a run that came through `django.tasks`, what the back end has to report about it.
    enqueued = models.JSONField(null=True, blank=True)
    # A fan-out has one run for the step, which calls no job, and one for each item, which is a part.
    parts = models.IntegerField(_("parts"), null=True, blank=True)
    part = models.IntegerField(_("part"), null=True, blank=True)
    item = models.JSONField(_("item"), null=True, blank=True)
    # A step that was asked for as a rerun, so its completed parts run again too.
    repeats_parts = models.BooleanField(**initially(False))
    # Not PositiveIntegerField: PostgreSQL would prepare each check again for every statement.
    retries_used = models.IntegerField(**initially(0))
    snoozes = models.IntegerField(_("snoozes"), **initially(0))
    # How long its retry delay or latest snooze was to last.
    # A `due_at` further off than that came from a wrong clock.
    snoozed_for = models.DurationField(null=True, blank=True)
    # The latest two calls of `api.wake`, each with its `value`, its `by`, and the `call` of the job that it
    # is for. A call is known by the number of snoozes before it. `woken_call` is that of the latest wake.
    wakes = models.JSONField(null=True, blank=True)
    woken_call = models.IntegerField(null=True, blank=True)
    # The W3C traceparent of the job's span, if it was traced.
    trace = models.CharField(max_length=55, blank=True, **initially(""))
    started_at = InstantField(_("started at"), null=True, blank=True)
    finished_at = InstantField(_("finished at"), null=True, blank=True)
    duration = models.DurationField(_("duration"), null=True, blank=True)
    error = models.TextField(_("error"), blank=True, **initially(""))
    error_class = models.CharField(max_length=limits.CLASS_PATH_LENGTH, blank=True, **initially(""))
    result = ResultField(_("result"), null=True, blank=True)
    stored_result: Any
    output = models.TextField(_("output"), blank=True, **initially(""))
    progress_done = models.BigIntegerField(null=True, blank=True)
    progress_total = models.BigIntegerField(null=True, blank=True)
    # The ids of the prerequisites' runs that it waits for or used. Not keys, so that pruning stays cheap.
    used = models.JSONField(_("runs used"), null=True, blank=True)
    # Why a pending run has not started, as the scheduler last noted. Blank if it lacks only a worker.
    waiting_for = models.CharField(max_length=15, choices=WaitingFor, blank=True, **initially(""))
    waiting_until = InstantField(null=True, blank=True)
    # The task, and the run of it, that this run waits for, or that made it fail or be skipped.
    cause_task_id = models.BigIntegerField(null=True, blank=True)
    cause_run_id = models.BigIntegerField(null=True, blank=True)
    # A skipped stretch stands for this many occurrences, from `scheduled_for` to `covers_until`.
    covers = models.BigIntegerField(_("occurrences"), **initially(1))
    covers_until = InstantField(null=True, blank=True)
    # When it may start, jitter and retry delay included. Empty until a scheduler has made its followers,
    # or has started it.
    due_at = InstantField(_("due at"), null=True, blank=True)
    # When it was first handed to a remote executor.
    sent_at = InstantField(null=True, blank=True)
    owner = models.CharField(_("owner"), max_length=100, blank=True, **initially(""))
    # A person asked for it, so it runs even if its task is disabled.
    by_hand = models.BooleanField(**initially(False))
    ignore_prerequisites = models.BooleanField(**initially(False))
    requested_by = models.CharField(_("started by"), max_length=254, blank=True, **initially(""))
    cancel_requested = models.BooleanField(**initially(False))
    cancelled_by = models.CharField(_("cancelled by"), max_length=254, blank=True, **initially(""))

    objects = RunQuerySet.as_manager()

    class Meta:
        verbose_name = _("run")
        verbose_name_plural = _("runs")
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = [("cancel_run", "Can cancel run")]
        constraints = [
            models.UniqueConstraint(
                fields=["task", "scheduled_for", "key", "attempt"], name="sched_run_unique"
            )
        ]
        indexes = [
            models.Index(fields=["state", "scheduled_for"], name="sched_run_state"),
            # For a key's runs, keys by their start, and a task's occurrences among its one-off runs.
            models.Index(
                fields=["key", "task", "scheduled_for", "attempt"],
                name="sched_run_key",
                opclasses=["varchar_pattern_ops", "int8_ops", "timestamptz_ops", "int4_ops"],
            ),
            SparseIndex(
                fields=["state", "lane", "ready_at", "id"],
                name="sched_run_lane",
                rows=models.Q(state="pending"),
            ),
            SparseIndex(
                fields=["finished_at"], name="sched_run_ended", rows=models.Q(finished_at__isnull=False)
            ),
            # For the last runs of a task that have ended, however many wait behind them.
            SparseIndex(
                fields=["task", "finished_at"],
                name="sched_run_task_ended",
                rows=models.Q(finished_at__isnull=False),
            ),
            SparseIndex(
                fields=["reason", "scheduled_for"], name="sched_run_reason", rows=models.Q(reason__gt="")
            ),
            SparseIndex(
                fields=["lock", "state", "ready_at", "id"], name="sched_run_lock", rows=models.Q(lock__gt="")
            ),
        ]

    def __str__(self) -> str:
        return f"{self.task} #{self.pk}"

    @property
    def has_ended(self) -> bool:
        return self.state not in UNFINISHED

    def join_lane(self) -> None:
        """Call before a pending run with a key is stored. After that, `announce` its lane and time."""
        waits_if_paused = self.trigger == Trigger.ONE_OFF and not self.by_hand
        self.lane = lane_name(self.task_id, self.priority, self.executor, waits_if_paused=waits_if_paused)
        self.ready_at = self.due_at or self.scheduled_for

    @property
    def is_snoozed(self) -> bool:
        return self.state == State.PENDING and self.snoozes > 0 and self.woken_call != self.snoozes

    def attempts(self) -> RunQuerySet:
        """Every attempt at this run's occurrence, oldest first."""
        same = Run.objects.filter(task=self.task_id, scheduled_for=self.scheduled_for, key=self.key)
        return same.order_by("attempt")

    def part_runs(self) -> RunQuerySet:
        """The last attempt at each part of this step of a fan-out, in the order of the items."""
        same_time = Run.objects.parts_of(self.key).filter(task=self.task_id, scheduled_for=self.scheduled_for)
        # A subquery for each part can take a minute on PostgreSQL, whose statistics lack the new rows.
        newest_first = models.Window(RowNumber(), partition_by="key", order_by="-attempt")
        superseded = same_time.annotate(rank=newest_first).filter(models.Q(rank__gt=1)).values("pk")
        key = Concat(models.Value(f"{self.key}["), "part", models.Value("]"), output_field=models.CharField())
        own = same_time.filter(key=key, part__lt=self.parts or 0)
        return own.exclude(pk__in=superseded).order_by("part")

    @property
    def step_key(self) -> str:
        """For a part, the key of its step. A part's key is that, followed by its number in brackets."""
        return self.key if self.part is None else self.key.rpartition("[")[0]


class RunKey(Internal):
    """Only a row to lock, so that those who use one task's key take turns. It can be pruned at any time."""

    # The task's id and the key. With any other unique index, MySQL would lock the keys beside it too.
    name = NameField(max_length=limits.KEY_LENGTH + 20, primary_key=True)
    used_at = InstantField()


class PrunedPeriod(Internal):
    """The time for which a task's history has been pruned. A time in it that has no run may have had one."""

    task = models.OneToOneField(Task, models.CASCADE, primary_key=True, related_name="+", db_constraint=False)
    start = InstantField()
    end = InstantField()

    @classmethod
    def extend(cls, runs: RunQuerySet) -> None:
        """Take in the intervals of these runs. Call it in the transaction that deletes them."""
        occurrences = runs.occurrences().values_list("task")
        bounds = models.Min("interval_start"), models.Min("scheduled_for"), models.Max("scheduled_for")
        periods = [
            cls(task_id, min(start or first, first - INSTANT), last)
            for task_id, start, first, last in occurrences.annotate(*bounds)
        ]
        stored = cls.objects.select_for_update().in_bulk([period.pk for period in periods])
        for period in periods:
            old = stored.get(period.pk, period)
            period.start, period.end = min(period.start, old.start), max(period.end, old.end)
        cls.objects.filter(pk__in=list(stored)).delete()
        PrunedPeriod.objects.bulk_create(periods)

    def overlaps(self, start: datetime | None, end: datetime) -> bool:
        """Whether it shares any time with an occurrence's interval."""
        return bool(self.start < end and (start or end - INSTANT) < self.end)
