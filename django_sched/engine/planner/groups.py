"""The places that runs take under `GROUP_LIMITS`."""

import sys
from collections import Counter
from collections.abc import Container, Mapping
from datetime import datetime

from django_sched.db.rows import RunRow
from django_sched.rules.states import State


class Groups:
    """A started run keeps its place until it has ended, even if its task is deleted or set aside."""

    def __init__(self, limits: Mapping[str, int]) -> None:
        self.limits = limits
        self._holders: dict[int, tuple[str, RunRow | None]] = {}
        self._taken = Counter[str]()
        self._deadlines: dict[int, datetime] = {}

    def room(self, group: str) -> int:
        return self.limits[group] - self._taken[group] if group in self.limits else sys.maxsize

    def enter(self, run: RunRow) -> None:
        self.leave(run.id)
        if (group := run.task.group) in self.limits:
            self._holders[run.id] = group, run
            self._taken[group] += 1

    def leave(self, run_id: int) -> None:
        if holder := self._holders.pop(run_id, None):
            self._taken[holder[0]] -= 1
            self._deadlines.pop(run_id, None)

    def holders(self, task_ids: Container[int] | None = None) -> list[RunRow]:
        """The runs that have a place: all, or those of these tasks."""
        runs = [run for _group, run in self._holders.values() if run]
        return [run for run in runs if task_ids is None or run.task.id in task_ids]

    def keep_place(self, run_id: int, group: str, deadline: datetime) -> None:
        """For a job whose task was deleted before this process led."""
        self._holders[run_id], self._deadlines[run_id] = (group, None), deadline
        self._taken[group] += 1

    def tasks_deleted(self, task_ids: Container[int], deadline: datetime) -> None:
        """Their running jobs keep their places until their owners report, or at most until the deadline."""
        for run in self.holders(task_ids):
            if run.state == State.RUNNING:
                self._deadlines.setdefault(run.id, deadline)
            else:
                self.leave(run.id)

    def expire(self, now: datetime) -> None:
        for run_id in [run_id for run_id, deadline in self._deadlines.items() if deadline <= now]:
            self.leave(run_id)
