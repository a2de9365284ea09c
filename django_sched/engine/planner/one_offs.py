"""Takes up one-off runs as they come due. Until then they are only rows, however many there are."""

from collections.abc import Iterable
from datetime import datetime

from django_sched.db.rows import RunRow
from django_sched.engine.planner.heap import IndexedHeap
from django_sched.engine.planner.occurrences import Occurrences
from django_sched.engine.planner.reader import Reader

PAGE = 500
MOST_OF_TASK, MOST_IN_ALL = 2_000, 30_000
"""With this many unfinished runs in memory, a task's further one-off runs stay in the database for now."""


class OneOffs:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.store, self.queue = reader, reader.store, reader.queue
        self.clear()

    def clear(self) -> None:
        self._tasks = IndexedHeap[datetime]()
        """When each task may next have a one-off run that is due."""
        self._full: dict[int, bool] = {}
        """Tasks that wait for room in the queue, and whether each has dependents."""

    def look_ahead(self, after: datetime | None, now: datetime) -> None:
        """Find the tasks that have one-off runs between this time and the timetable's horizon."""
        self.expect(self.store.runs.tasks_with_one_offs(after, self.reader.timetable.horizon or now), now)

    def has_due(self, now: datetime) -> bool:
        at = self.next_time(now)
        return bool(at and at <= now)

    def expect(self, task_ids: Iterable[int], at: datetime) -> None:
        """These tasks may have a one-off run at this time. Beyond the horizon, `look_ahead` will find it."""
        if not (horizon := self.reader.timetable.horizon) or at > horizon:
            return
        for task_id in task_ids:
            self._tasks.put(task_id, min(at, self._tasks.key_of(task_id) or at))

    def next_time(self, now: datetime) -> datetime | None:
        return now if any(map(self._has_room, self._full)) else self._tasks.first_key()

    def admit_due(self, new: Occurrences) -> None:
        now, horizon = new.now, self.reader.timetable.horizon or new.now
        self.expect(with_room := list(filter(self._has_room, self._full)), now)
        self._full = {task_id: flag for task_id, flag in self._full.items() if task_id not in with_room}
        task_ids: list[int] = []
        while len(task_ids) < PAGE and (at := self._tasks.first_key()) and at <= now:
            task_ids.append(self._tasks.pop())
        tasks = {}
        for task in self.reader.read_tasks(task_ids):
            if task.timing.enabled and self._has_room(task.id, has_dependents=task.has_dependents):
                tasks[task.id] = task
            elif task.timing.enabled:
                self._full[task.id] = task.has_dependents
        runs: list[RunRow] = self.reader.isolation.read(
            tasks, lambda ids: self.store.runs.one_offs({pk: tasks[pk] for pk in ids}, horizon, PAGE)
        )
        new.prepare(tasks.values())
        for run in runs:
            if run.scheduled_for <= now and not new.is_full:
                new.admit(run)
            else:
                self.expect([run.task.id], run.scheduled_for)
        if len(runs) >= PAGE:  # any of them may have more
            self.expect(tasks, min(run.scheduled_for for run in runs[PAGE - 1 :]))

    def _has_room(self, task_id: int, *, has_dependents: bool = False) -> bool:
        own = len(self.queue.runs_of(task_id))
        if len(self.queue.runs) < MOST_IN_ALL:
            return own < MOST_OF_TASK
        return not (own or has_dependents or self._full.get(task_id))
