"""What the engine and a worker say to each other. Times are packed, because they are slow to pickle."""

from datetime import UTC, datetime, timedelta
from enum import IntEnum
from typing import Any, NamedTuple


class Job(NamedTuple):
    run_id: int
    task_id: int
    task_name: str
    scheduled_for: datetime
    attempt: int
    action: str
    args: str
    """JSON text, as stored: only the worker decodes it, so a bad value fails one run."""
    kwargs: str
    timeout: timedelta | None
    on_timeout: str
    is_callback: bool = False
    """Call `on_timeout` for this run, whose timeout is already recorded, instead of `action`."""
    once: bool = False
    key: str = ""
    snoozes: int = 0
    has_inputs: bool = False
    is_source: bool = False
    """Another task fans out over its result, which may therefore be larger."""

    @property
    def path(self) -> str:
        """The action to call."""
        return self.on_timeout if self.is_callback else self.action

    def pack(self) -> tuple[Any, ...]:
        """Without the timeout, which the pool enforces."""
        return *self[:3], self.scheduled_for.isoformat(), *self[4:8], None, *self[9:]

    @classmethod
    def unpack(cls, fields: tuple[Any, ...]) -> "Job":
        return cls._make((*fields[:3], datetime.fromisoformat(fields[3]), *fields[4:]))


class Outcome(NamedTuple):
    job: Job
    reason: str
    """Empty for success; otherwise a `states.Reason`."""
    started_at: datetime
    duration: timedelta
    error: str = ""
    result: str | None = None
    """JSON text that every supported database accepts."""
    output: str = ""
    snooze: float = 0
    """With the reason `states.SNOOZED`: the seconds after which to call the job again."""
    trace: str = ""

    def pack(self) -> tuple[Any, ...]:
        """Without the job and the output, which the pool has."""
        return (
            self.reason,
            self.started_at.timestamp(),
            self.duration.total_seconds(),
            self.error,
            self.result,
            self.snooze,
            self.trace,
        )

    @classmethod
    def unpack(cls, job: Job, fields: tuple[Any, ...], output: str) -> "Outcome":
        reason, at, seconds, error, result, snooze, trace = fields
        return cls(
            job,
            reason,
            datetime.fromtimestamp(at, UTC),
            timedelta(0, seconds),
            error,
            result,
            output,
            snooze,
            trace,
        )


class AfterJob(IntEnum):
    """The state in which a job has left its worker."""

    IDLE = 0
    HOLDING = 1
    """Idle, with a database connection or much memory."""
    EXITING = 2


class SharedLimits(NamedTuple):
    """How many jobs a shared pool runs at once."""

    concurrency: int
    """On event loops."""
    threads: int

    @property
    def slots(self) -> int:
        return max(self.concurrency, self.threads)


class Order:
    """What a pool sends to a shared worker, each with one value."""

    RUN = 0
    """A list of slots and packed jobs."""
    STOP = 1
    """A slot."""
    LIMIT_CONNECTIONS = 2
    """How many database connections its async jobs may have."""
    RETIRED = 3
    """No more jobs will come."""


class News:
    """What a shared worker sends back, in lists, each with a slot and one value."""

    ENDED = 0
    """The packed outcome, or None for a job that was stopped."""
    STOPPING = 1
    """Where the job was when it was told to stop."""
    IS_ASYNC = 2
    """Whether the worker's action runs on the event loop."""
    RETIRING = 3
    """The worker should get no more jobs."""
    BLOCKED = 4
    """Where a job has blocked the event loop for too long. The worker should be killed."""
    CONNECTIONS = 5
    """The limit that it keeps to, and how many connections its async jobs have."""


class Snapshot(NamedTuple):
    """What a running job has printed and reported so far."""

    run_id: int
    output: str
    progress_done: int | None
    progress_total: int | None
