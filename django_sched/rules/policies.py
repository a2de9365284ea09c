"""Catch-up, overlap, jitter and retry delays. Pure."""

from collections.abc import Collection
from datetime import datetime, timedelta
from enum import Enum, auto
from hashlib import blake2b
from typing import NamedTuple

from django_sched import limits
from django_sched.rules.rows import Phase, RunRow, TaskRow
from django_sched.rules.states import CatchUp, Overlap, Reason, State, Trigger
from django_sched.rules.timing import ScheduleState, SkippedRange

ON_TIME = timedelta(minutes=1)
CLOCK_SKEW = timedelta(seconds=1)
LONGEST_BACKOFF = timedelta(hours=1)


class Due(NamedTuple):
    position: ScheduleState
    times: list[datetime]
    trigger: str
    missed: SkippedRange | None


def come_due(position: ScheduleState, task: TaskRow, now: datetime, watching_since: datetime) -> Due:
    """Account for every occurrence up to `now`: those to run, and those missed before them."""
    timing, first = position.timing, position.next_at
    assert first and first <= now
    schedule, until = timing.parse(), min(now, timing.ends_at or now)
    most = limits.CATCH_UP if task.catch_up == CatchUp.ALL else 1
    size, last, following = 1, [first], schedule.next_after(first)
    if following and following <= until:
        size, last = schedule.span(first, until, keep=most + 1)
        following = schedule.next_after(last[-1])
    recent = now - last[-1] < ON_TIME
    on_time = recent and last[-1] >= watching_since
    times = [] if task.catch_up == CatchUp.SKIP and not recent else last[-most:]
    if window := task.catch_up_window:
        times = [at for at in times if now - at <= window or (on_time and at == last[-1])]
    missed = None
    if size > len(times):
        missed = SkippedRange(Reason.MISSED, first, last[-len(times) - 1], size - len(times))
    moved = ScheduleState(timing, timing.clip(following), last[-1], position.done)
    return Due(moved, times, Trigger.SCHEDULE if on_time and size == 1 else Trigger.CATCH_UP, missed)


class Admission(Enum):
    JOIN = auto()
    SKIP = auto()
    REPLACE = auto()


def admit(run: RunRow, ahead: Collection[RunRow]) -> Admission:
    """What becomes of a new run, given the unfinished runs of its task."""
    if not ahead or run.task.overlap == Overlap.ALLOW or run.attempt > 1:
        return Admission.JOIN
    # Whoever asks for a backlog wants no gaps, so the occurrences that come due meanwhile join it.
    if in_backlog(run) or any(o.phase is Phase.QUEUED and in_backlog(o) for o in ahead):
        return Admission.JOIN if len(ahead) < limits.UNFINISHED_RUNS else Admission.SKIP
    if run.task.overlap == Overlap.REPLACE:
        return Admission.REPLACE
    # A run that the last scheduler left pending was not slow, and must not displace the latest occurrence.
    inherited = run.trigger == Trigger.CATCH_UP and all(other.state == State.PENDING for other in ahead)
    queues = run.task.overlap == Overlap.QUEUE or inherited
    return Admission.JOIN if queues and len(ahead) == 1 else Admission.SKIP


def in_backlog(run: RunRow) -> bool:
    if run.trigger == Trigger.CATCH_UP:
        return run.task.catch_up == CatchUp.ALL or run.task.is_after
    return run.trigger == Trigger.BACKFILL


def may_join(run: RunRow, others: Collection[RunRow]) -> bool:
    """Whether `run` may have its turn while these other runs of its task are having theirs."""
    if run.task.overlap != Overlap.ALLOW:
        return False
    in_order = run.trigger == Trigger.CATCH_UP and in_backlog(run)
    return not in_order or all(other.trigger != Trigger.CATCH_UP for other in others)


def is_deferred(run: RunRow, now: datetime) -> bool:
    """Whether the run waits for its time without holding up its task's other runs.

    A retry does, unless it is part of a backlog, which keeps its order. So does a run for a future time.
    """
    if not run.due_at or run.due_at <= now:
        return False
    return run.scheduled_for > now or (run.attempt > 1 and not run.snoozes and not in_backlog(run))


def corrected_due_at(run: RunRow, now: datetime) -> datetime | None:
    """An earlier `due_at`, if the task's jitter or retry delay, or the clock, has been put right since."""
    if not run.due_at or run.due_at <= now:
        return None
    task = run.task
    if run.snoozes:
        latest = now + run.snoozed_for if run.snoozed_for else run.due_at
    elif run.retries_used:
        latest = now + backoff(task.retry_delay, task.id, run.scheduled_for, run.retries_used)
    else:
        latest = max(now, due_at(task.id, task.jitter, run.scheduled_for))
    return latest if run.due_at - latest > CLOCK_SKEW else None


def due_at(task_id: int, jitter: timedelta | None, scheduled_for: datetime) -> datetime:
    return scheduled_for + jitter * _fraction(task_id, scheduled_for) if jitter else scheduled_for


def backoff(retry_delay: timedelta, task_id: int, scheduled_for: datetime, attempt: int) -> timedelta:
    """The wait after this attempt. It doubles each time, plus up to a quarter so that retries spread out."""
    longest = max(retry_delay, LONGEST_BACKOFF).total_seconds()
    seconds = min(retry_delay.total_seconds() * 2 ** min(attempt - 1, 40), longest)
    return timedelta(seconds=seconds * (1 + _fraction(task_id, scheduled_for, attempt) / 4))


def _fraction(task_id: int, scheduled_for: datetime, attempt: int = 0) -> float:
    """In [0, 1), and the same in every process."""
    digest = blake2b(f"{task_id} {scheduled_for.timestamp()} {attempt}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) / 2**32
