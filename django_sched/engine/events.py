from typing import NamedTuple

from django_sched.executors.messages import Outcome


class Event(NamedTuple):
    """A run started or ended. Logs, signals and alerts are made from these."""

    run_id: int
    task_id: int
    task_name: str
    state: str
    reason: str = ""
    error: str = ""
    outcome: Outcome | None = None
