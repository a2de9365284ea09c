"""Which rows the planner must read again, and reading a bounded number of them in each turn."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from django_sched.db import Store
from django_sched.db.rows import Phase, RunRow, TaskRow
from django_sched.engine.isolation import Isolation
from django_sched.engine.planner.run_queue import RunQueue
from django_sched.engine.planner.timetable import Timetable
from django_sched.rules.states import UNFINISHED, State
from django_sched.rules.timing import CLOCK_TOLERANCE, READ_AHEAD

TASKS_PER_TURN = 500
RUNS_PER_TURN = 5_000
SWEEPS = 3
"""So many sweeps cover every task."""
IDS_PER_TURN = 4_000
MOST_TURNS_PER_SWEEP = 50
LARGEST_ID = 2**63 - 1
URGENT = -1


class Rows(NamedTuple):
    """What one turn has read."""

    tasks: dict[int, TaskRow]
    runs: list[RunRow]
    deleted: list[int]
    edited: set[int]
    """The tasks that were read because they have changed."""
    ended: dict[int, bool]
    """The runs that have ended or gone, and whether each completed."""


class Reader:
    def __init__(self, store: Store, isolation: Isolation, queue: RunQueue, timetable: Timetable) -> None:
        self.store, self.isolation, self.queue, self.timetable = store, isolation, queue, timetable
        self._tasks: dict[int, int] = {}
        """Tasks to read with their unfinished runs, and about how many of those each has."""
        self._edited: set[int] = set()
        self._runs: list[int] = []
        self._last_edited: set[int] = set()
        self._coming_sweeps: list[list[tuple[int, int]]] = []
        self._unswept: list[tuple[int, int]] = []
        """The ranges of ids that this sweep has yet to look at. It takes one in each turn."""

    def __bool__(self) -> bool:
        """Whether anything waits to be read."""
        return bool(self._tasks or self._runs or self._unswept)

    def has_not_loaded(self, task_id: int) -> bool:
        """Whether the task may have unfinished runs of which the queue knows nothing."""
        return task_id in self._tasks and task_id not in self.queue.tasks

    def add_runs(self, run_ids: Iterable[int]) -> None:
        self._runs += run_ids

    def add_tasks(self, task_ids: Iterable[int], *, edited: bool = True) -> None:
        for task_id in task_ids:
            self._tasks.setdefault(task_id, len(self.queue.runs_of(task_id)))
            if edited:
                self._edited.add(task_id)

    def start_again(self) -> None:
        """After a failed turn, whose edits may have been read but not applied."""
        self.add_tasks(self._last_edited)

    # Finding what no command has named, such as edits by `QuerySet.update` or raw SQL.

    def find_all_edits(self, now: datetime) -> None:
        """Add every task that was edited, is broken, or has times that lie ahead of the clock."""
        self.add_tasks(self.store.tasks.edited(-LARGEST_ID, LARGEST_ID))
        self.add_tasks(self.store.tasks.doubtful(now + CLOCK_TOLERANCE))

    def find_some_edits(self) -> None:
        """Have the next turns add the edited ones among a part of the tasks."""
        if not self._coming_sweeps:
            low, high = self.store.tasks.id_range()
            count = SWEEPS * min((high - low) // (SWEEPS * IDS_PER_TURN) + 1, MOST_TURNS_PER_SWEEP)
            inner = [low + (high - low) * n // count for n in range(1, count)]
            ranges = list(pairwise([-LARGEST_ID, *inner, LARGEST_ID]))
            self._coming_sweeps = [ranges[n::SWEEPS] for n in range(SWEEPS)]
        self._unswept = list(dict.fromkeys(self._coming_sweeps.pop() + self._unswept))

    def find_unfinished(self, now: datetime) -> None:
        """Add the tasks whose unfinished runs are not in the queue."""
        rows = self.store.runs.count_unfinished(now + READ_AHEAD)
        rows = [row for row in rows if row.task_id not in self.queue.tasks]
        # What has started is read first and at once, because it counts for the groups' limits.
        started = [row.task_id for row in rows if row.started]
        urgent = dict.fromkeys(started + [run.task.id for run in self.queue.groups.holders()], URGENT)
        self._tasks = urgent | self._tasks | {row.task_id: row.runs for row in rows} | urgent

    # Reading.

    def read_tasks(self, task_ids: Iterable[int]) -> list[TaskRow]:
        """Those that exist and can be read. The others are set aside."""
        return self.isolation.read(task_ids, lambda ids: self.store.tasks.read(ids).values())

    def read(self, now: datetime) -> Rows:
        """Read the runs that have changed, some of the tasks that have, and some that are about to fire."""
        if self._unswept:
            self.add_tasks(self.store.tasks.edited(*self._unswept.pop()))
        changed_runs, ended = self._read_run_states()
        coming = self.timetable.to_read(now, TASKS_PER_TURN)
        with_runs = {*self.isolation.retried, *self._next_tasks()}
        with_runs |= {pk for pk in (*coming, *changed_runs) if self._tasks.pop(pk, None) is not None}
        edited = self._last_edited = with_runs & self._edited
        self._edited -= edited
        # An edge changes its prerequisite too, but only the dependent's id is in the command.
        prerequisites = [
            edge.prerequisite_id for edge in self.isolation.read(edited, self.store.tasks.edges_into)
        ]
        in_memory = [pk for pk in prerequisites if pk in self.timetable or pk in self.queue.tasks]
        task_ids = {*with_runs, *coming, *changed_runs, *in_memory}
        tasks, store = {task.id: task for task in self.read_tasks(task_ids)}, self.store.runs
        runs = self.isolation.read(
            with_runs & tasks.keys(),
            lambda ids: store.unfinished({pk: tasks[pk] for pk in ids}, now + READ_AHEAD),
        )
        runs += self.isolation.read(
            changed_runs.keys() & tasks.keys(),
            lambda ids: store.read([run_id for pk in ids for run_id in changed_runs[pk]], tasks),
        )
        runs = list({run.id: run for run in runs}.values())
        if set_aside := task_ids & self.isolation.set_aside.keys():
            tasks = {pk: task for pk, task in tasks.items() if pk not in set_aside}
            runs = [run for run in runs if run.task.id in tasks]
        whole = with_runs & tasks.keys()
        known = [run for pk in whole for run in self.queue.runs_of(pk)] + self.queue.groups.holders(whole)
        ended |= dict.fromkeys({run.id for run in known} - {run.id for run in runs}, False)
        return Rows(tasks, runs, list(task_ids - set_aside - tasks.keys()), edited, ended)

    def _next_tasks(self) -> list[int]:
        task_ids: list[int] = []
        runs = 0
        for task_id, size in self._tasks.items():
            if size != URGENT and (runs >= RUNS_PER_TURN or len(task_ids) >= TASKS_PER_TURN):
                break
            task_ids.append(task_id)
            runs += size
        for task_id in task_ids:
            del self._tasks[task_id]
        return task_ids

    def _read_run_states(self) -> tuple[dict[int, list[int]], dict[int, bool]]:
        """Of the changed runs: by task, those that must be read in full; and those that have ended."""
        run_ids, self._runs = self._runs, []
        rows, unfinished, ended = self.store.runs.status(run_ids), defaultdict(list), {}
        for run_id in run_ids:
            row, known = rows.get(run_id), self.queue.runs.get(run_id)
            if row and row.state == State.RUNNING and known and known.phase is Phase.STARTED:
                known.state = State.RUNNING  # a remote worker has claimed it
            elif row and row.state in UNFINISHED:
                unfinished[row.task_id].append(run_id)
            else:
                ended[run_id] = row is not None and row.state == State.COMPLETED
        return unfinished, ended
