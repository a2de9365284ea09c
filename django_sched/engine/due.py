"""The tasks that fire within the next few seconds. The others are only in the database."""

from collections import Counter, defaultdict
from datetime import datetime, timedelta

from django_sched.db.tasks import Move
from django_sched.engine.occurrences import Occurrences
from django_sched.engine.tick import Tick
from django_sched.rules import policies
from django_sched.rules.heap import IndexedHeap
from django_sched.rules.rows import TaskRow
from django_sched.rules.states import Trigger

BYTES_AHEAD = 16 * 2**20
"""Tasks are read before their time, so that their runs start sooner, up to about this much memory."""
BYTES_PER_TASK = 1_000
FIRED_PER_STEP = 500
CATCH_UP_PAUSE = timedelta(seconds=1)


class DueHeap:
    """The tasks that fire by the horizon, the earliest first.

    `catching_up` names the tasks whose catch-up has made only some of its occurrences.
    """

    def __init__(self, catching_up: set[int]) -> None:
        self._catching_up = catching_up
        self._horizon: datetime | None = None
        self._unread = IndexedHeap[int, datetime]()
        self._heap = IndexedHeap[int, tuple[datetime, int]]()
        self._tasks: dict[int, TaskRow] = {}
        self._bytes = 0

    def __contains__(self, task_id: int) -> bool:
        return task_id in self._tasks

    def look_ahead(self, tick: Tick, horizon: datetime) -> None:
        if not self._horizon:
            for task_id in tick.store.tasks.overdue(tick.now):
                self._unread.put(task_id, tick.now)
        for task_id, at in tick.store.tasks.due(self._horizon or tick.now, horizon):
            self._unread.put(task_id, at)
        self._horizon = horizon

    def has_unread(self, now: datetime) -> bool:
        at = self._unread.first_key()
        return bool(at and (at <= now or self._bytes < BYTES_AHEAD))

    def has_due(self, now: datetime) -> bool:
        first = self._heap.first_key()
        return bool(first and first[0] <= now)

    def next_time(self, now: datetime) -> datetime | None:
        """When there is next a task to read or to fire."""
        if self.has_unread(now):
            return now
        first = self._heap.first_key()
        return min(filter(None, [self._unread.first_key(), first and first[0]]), default=None)

    def take_unread(self, now: datetime, most: int) -> list[int]:
        task_ids: list[int] = []
        while len(task_ids) < most and self.has_unread(now):
            task_ids.append(self._unread.pop())
        return task_ids

    def put(self, task: TaskRow, at: datetime | None = None) -> None:
        """Take in a task that has just been read. `at` puts its firing off."""
        self.discard(task.id)
        at = at or (task.position and task.position.fires_at)
        if at and self._horizon and at <= self._horizon:
            self._tasks[task.id] = task
            self._heap.put(task.id, (at, -task.priority))
            self._bytes += _size(task)

    def discard(self, task_id: int) -> None:
        self._unread.discard(task_id)
        if task := self._tasks.pop(task_id, None):
            self._heap.discard(task_id)
            self._bytes -= _size(task)

    def fire(self, tick: Tick, new: Occurrences, watching_since: datetime) -> None:
        """Make the occurrences of some tasks that are due. One before `watching_since` is a catch-up."""
        tasks: list[TaskRow] = []
        while len(tasks) < FIRED_PER_STEP and self.has_due(tick.now):
            tasks.append(self._tasks.pop(self._heap.pop()))
        self._bytes -= sum(map(_size, tasks))
        new.prepare(tasks)
        for task in tasks:
            if new.is_full:
                self.put(task)
            else:
                tick.quarantine.compute(task.id, self._fire, task, new, watching_since)

    def coming_actions(self) -> dict[str, Counter[str]]:
        """For each executor, how many tasks of each action are about to fire."""
        actions = defaultdict[str, Counter[str]](Counter)
        for task in self._tasks.values():
            actions[task.executor][task.action] += 1
        return actions

    def _fire(self, task: TaskRow, new: Occurrences, watching_since: datetime) -> None:
        """A long catch-up makes some of its occurrences, and comes back for the rest."""
        assert task.position and self._horizon
        position, times, trigger, missed = policies.come_due(task.position, task, new.now, watching_since)
        made = len(times)
        if made > 1 or task.id in self._catching_up:
            made, trigger = min(made, new.room_to_catch_up(task)), Trigger.CATCH_UP
            self._catching_up.discard(task.id)
        if missed:
            new.add_skipped(task, missed)
        for at in times[:made]:
            new.add(task, at, trigger)
        if made < len(times):
            last_at = times[made - 1] if made else missed.last if missed else task.position.last_at
            position = position._replace(next_at=times[made], last_at=last_at)
            self._catching_up.add(task.id)
            self.put(task.at(position), new.now if made else new.now + CATCH_UP_PAUSE)
        elif position.next_at and position.next_at <= self._horizon:
            self._unread.put(task.id, position.next_at)
        new.decisions.moves.append(Move(task, position))


def _size(task: TaskRow) -> int:
    return BYTES_PER_TASK + len(task.args) + len(task.kwargs)
