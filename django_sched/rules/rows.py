"""The engine's view of its rows. Model instances would cost more than a quick job."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from django_sched import schedules
from django_sched.rules import locks
from django_sched.rules.states import UNFINISHED, State, Trigger
from django_sched.rules.timing import ScheduleSpec, ScheduleState, SkippedRange
from django_sched.vendors import to_json


class TaskRow(NamedTuple):
    id: int
    name: str
    action: str
    args: str
    """JSON text. Only the worker decodes it, so a bad value fails one run."""
    kwargs: str
    timeout: timedelta | None
    on_timeout: str
    overlap: str
    catch_up: str
    catch_up_window: timedelta | None
    retry_delay: timedelta
    priority: int
    group: str
    lock: str
    jitter: timedelta | None
    executor: str
    is_after: bool
    has_prerequisites: bool
    has_dependents: bool
    source: int | None
    """The prerequisite over whose result it fans out."""
    is_source: bool
    timing: ScheduleSpec
    position: ScheduleState | None
    """As stored in its cursor, which a new task lacks."""

    @property
    def is_done(self) -> bool:
        """Whether it is a `once` task that has completed."""
        return bool(self.position and self.position.done)

    @property
    def runs_once(self) -> bool:
        return self.timing.once or schedules.kind_of(self.timing.schedule) == "at"

    def at(self, position: ScheduleState | None) -> "TaskRow":
        """The same task with another position."""
        return self._replace(position=position)


class RunSummary(NamedTuple):
    """What a dependent needs to know of a prerequisite's run."""

    id: int
    task_id: int
    scheduled_for: datetime
    attempt: int
    state: str
    reason: str = ""
    by_hand: bool = False
    covers_until: datetime | None = None
    interval_start: datetime | None = None
    is_manual: bool = False
    has_own_kwargs: bool = False
    key: str = ""

    @property
    def may_fail(self) -> bool:
        """Whether it has failed, or still can."""
        return self.state in (State.FAILED, *UNFINISHED)


class Phase(Enum):
    """How far the planner has brought an unfinished run."""

    QUEUED = auto()
    """Behind an earlier run of its task."""
    EARLY = auto()
    """Before `due_at`."""
    WAITING = auto()
    """For its prerequisites."""
    FANNED_OUT = auto()
    """A step of a fan-out, which waits for its parts."""
    BLOCKED = auto()
    """Another run has its key, or its lock."""
    READY = auto()
    """Lacks only a worker, or room in its group."""
    STARTED = auto()
    """Running, or sent to a remote executor."""


class WaitReason(NamedTuple):
    """Why a run waits, or what caused its end. These are columns of `Run`."""

    waiting_for: str = ""
    waiting_until: datetime | None = None
    cause_task_id: int | None = None
    cause_run_id: int | None = None


NO_WAIT_REASON = WaitReason()


LOCK_LANE = "lock:"
"""With a lock after it, the lane of the runs that found that lock taken."""


def lane_name(task_id: int, priority: int | None, executor: str, *, waits_if_paused: bool) -> str:
    """Names the waiting runs among which the oldest can always start first, so that it is read first.

    `priority` and `executor` are the run's own, if it has any.
    """
    return f"{task_id}:{'' if priority is None else priority}:{executor}:{int(waits_if_paused)}"


def read_lane(lane: str) -> tuple[int, bool]:
    """The id of its task, and whether its runs wait while that is paused."""
    return int(lane.partition(":")[0]), lane.endswith("1")


@dataclass(slots=True, eq=False)
class RunRow:
    task: TaskRow
    scheduled_for: datetime
    trigger: str = Trigger.SCHEDULE.value
    due_at: datetime | None = None
    attempt: int = 1
    state: str = State.PENDING.value
    by_hand: bool = False
    ignore_prerequisites: bool = False
    sent: bool = False
    id: int = 0
    """Zero until it is stored."""
    used: str | None = None
    """The ids of the prerequisites' runs that count, as JSON."""
    wait_reason: WaitReason = NO_WAIT_REASON
    skipped: SkippedRange | None = None
    key: str = ""
    own_kwargs: str | None = None
    parts: int | None = None
    repeats_parts: bool = False
    part: int | None = None
    item: str | None = None
    retries_used: int = 0
    snoozes: int = 0
    is_manual: bool = False
    interval_start: datetime | None = None
    snoozed_for: timedelta | None = None
    own_args: str | None = None
    priority: int | None = None
    executor: str = ""
    lock: str = ""
    enqueued: str | None = None
    lane: str = ""
    ready_at: datetime | None = None
    # The planner's own:
    phase: Phase = Phase.QUEUED
    waiting_since: datetime | None = None
    open_parts: int = 0
    """For a step, how many of its parts must end before it is worth looking whether all have."""

    @property
    def waits_if_paused(self) -> bool:
        return self.trigger == Trigger.ONE_OFF and not self.by_hand

    @property
    def has_own_key(self) -> bool:
        """Whether its key is a caller's, of which only one run may go at a time. A part's key is not."""
        return bool(self.key) and self.part is None

    @property
    def own_lane(self) -> str:
        """The lane that it waits in, unless it waits for its lock. Occurrences have none."""
        if not self.key:
            return ""
        return lane_name(self.task.id, self.priority, self.executor, waits_if_paused=self.waits_if_paused)

    @property
    def may_have_followers_in_rows(self) -> bool:
        """Whether runs with its key may wait for it, and not be in memory."""
        return self.task.has_dependents and self.has_own_key

    @property
    def step(self) -> tuple[int, datetime, str]:
        """What a step of a fan-out and its parts have in common."""
        return (
            self.task.id,
            self.scheduled_for,
            self.key if self.part is None else self.key.rpartition("[")[0],
        )

    @property
    def is_extra(self) -> bool:
        """Whether it lies outside its task's schedule, as manual and one-off runs do."""
        return self.is_manual or bool(self.key)

    def summary(self) -> RunSummary:
        identity = self.id, self.task.id, self.scheduled_for, self.attempt
        return RunSummary(
            *identity, self.state, is_manual=self.is_manual, has_own_kwargs=bool(self.own_kwargs)
        )

    @property
    def is_last_if_completed(self) -> bool:
        """Whether its success makes its `once` task done."""
        return self.task.timing.once and not (self.key or self.own_kwargs)

    def filled_lock(self) -> str:
        """Its task's lock, for a run that was stored without one. Raises if a value is missing."""
        item = ... if self.part is None else json.loads(self.item or "null")
        return locks.fill(self.task.lock, json.loads(self.arguments()[1]), self.step[2], item)

    def arguments(self) -> tuple[str, str]:
        """The `args` and `kwargs` to call the job with, as JSON."""
        if self.enqueued:  # nothing that people can edit reaches a function that may not be allowed
            return self.own_args or "[]", self.own_kwargs or "{}"
        args, kwargs = self.own_args or self.task.args, self.task.kwargs
        if self.part is not None or self.own_kwargs:
            with suppress(TypeError, ValueError):  # the worker says what is wrong with the task's
                if self.part is not None:
                    args = to_json([json.loads(self.item or "null")] + json.loads(args))  # noqa: RUF005
                if self.own_kwargs:
                    kwargs = to_json(json.loads(kwargs) | json.loads(self.own_kwargs))
        return args, kwargs


class Ending(NamedTuple):
    """The end of a run for which no job has reported an outcome."""

    run: RunRow
    state: str
    reason: str
    error: str
    cause: RunRow | WaitReason = NO_WAIT_REASON
    """A run if that may not have an id yet."""
