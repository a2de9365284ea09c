"""What the engine and a worker say to each other. Plain values, so that they cross a pipe cheaply."""

from datetime import datetime, timedelta
from typing import NamedTuple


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


class Snapshot(NamedTuple):
    """What a running job has printed and reported so far."""

    run_id: int
    output: str
    progress_done: int | None
    progress_total: int | None
