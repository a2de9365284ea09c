"""What the runner needs from a pool of workers."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from django_sched.executors.messages import Job, Outcome, Snapshot


class BootError(RuntimeError):
    """No worker could be started."""


class Pool(Protocol):
    """Runs jobs, and stops those that must stop. It never uses the database.

    A pool is made with a `notify` function. It calls that, from its own thread, when there are outcomes to
    collect or jobs to withdraw, and when `capacity` or `problem` changes.
    """

    @property
    def capacity(self) -> int:
        """How many jobs it can run at once just now: its size, or fewer while it cannot start workers."""

    @property
    def problem(self) -> str:
        """Why it has no worker and cannot start one. Empty if it can run jobs."""

    def slots(self, action: str) -> tuple[str, int]:
        """The name of the slots that this action's jobs take, and how many of them the pool has just now."""

    def start(self) -> None:
        """Return once a worker is ready, or raise `BootError`."""

    def close(self) -> None:
        """End every worker. Jobs in flight are killed, and `collect` has them as interrupted."""

    def submit_many(self, jobs: Iterable[Job]) -> None:
        """Run each job when a worker is free. It comes back once, from `collect` or from `withdraw`."""

    def collect(self) -> list[Outcome]:
        """The outcomes since the last call."""

    def withdraw(self) -> list[Job]:
        """Give back the submitted jobs that have not begun, and for which no worker can be started."""

    def stop(self, run_id: int, reason: str) -> None:
        """Interrupt a job, and kill it after `KILL_GRACE`. The first reason given is the outcome's."""

    def snapshots(self) -> list[Snapshot]:
        """The running jobs whose output or progress has changed since the last call."""

    def warm(self, actions: Mapping[str, int]) -> None:
        """Get workers ready: these many jobs of these actions are due within seconds."""
