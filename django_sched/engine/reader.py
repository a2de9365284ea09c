"""Which rows the planner must read again, and reading a bounded number of them in each tick."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from django_sched.engine.due import DueHeap
from django_sched.engine.run_queue import RunQueue
from django_sched.engine.tick import Suspect, Tick
from django_sched.rules.rows import RunRow, TaskRow
from django_sched.rules.states import UNFINISHED, State
from django_sched.rules.timing import CLOCK_TOLERANCE, READ_AHEAD

TASKS_PER_TICK = 500
RUNS_PER_TICK = 5_000
SWEEPS = 3
"""So many sweeps cover every task."""
IDS_PER_TICK = 4_000
MOST_TICKS_PER_SWEEP = 50
LARGEST_ID = 2**63 - 1


class Rows(NamedTuple):
    """What one tick has read."""

    tasks: dict[int, TaskRow]
    runs: list[RunRow]
    deleted: list[int]
    edited: set[int]
    """The tasks that were read because they have changed."""
    ended: dict[int, bool]
    """The runs that have ended or gone, and whether each completed."""
    claimed: list[int]
    """The runs that a remote worker has claimed."""
    in_lanes: list[Any]
    """`id`, `lane` and `ready_at` of the changed runs that now wait as only rows."""


class Reader:
    """It looks at the queue and the heap to know what is in memory, and changes neither's runs or tasks."""

    def __init__(self, queue: RunQueue, due: DueHeap) -> None:
        self._queue, self._due = queue, due
        self._tasks: dict[int, int] = {}
        """Tasks to read with their unfinished runs, and about how many of those each has."""
        self._urgent: set[int] = set()
        """Those to read in the next tick, however many they are."""
        self._edited: set[int] = set()
        self._runs: list[int] = []
        self._found: list[Suspect] = []
        """Runs in lanes that are to come into memory."""
        self._unswept = deque[tuple[int, int]]()
        """The ranges of task ids that this round of sweeps has yet to look at, one in each tick."""
        self._ranges_per_sweep = self._ranges_due = 0

    @property
    def has_work(self) -> bool:
        return bool(self._tasks or self._runs or self._found or self._ranges_due)

    def has_not_loaded(self, task_id: int) -> bool:
        """Whether the task may have unfinished runs of which the queue knows nothing."""
        return task_id in self._tasks and not self._queue.runs_of(task_id)

    def add_runs(self, run_ids: Iterable[int]) -> None:
        self._runs += run_ids

    def add_found(self, task_id: int, run_ids: Iterable[int]) -> None:
        self._found += [Suspect(task_id, run_id) for run_id in run_ids]

    def add_tasks(self, task_ids: Iterable[int], *, edited: bool = True) -> None:
        for task_id in task_ids:
            self._tasks.setdefault(task_id, len(self._queue.runs_of(task_id)))
            if edited:
                self._edited.add(task_id)

    # Finding what no command has named, such as edits by `QuerySet.update` or raw SQL.

    def find_all_edits(self, tick: Tick) -> None:
        """Add every task that was edited, is broken, or has times that lie ahead of the clock."""
        self.add_tasks(tick.store.tasks.edited(-LARGEST_ID, LARGEST_ID))
        self.add_tasks(tick.store.tasks.doubtful(tick.now + CLOCK_TOLERANCE))

    def find_some_edits(self, tick: Tick) -> None:
        """Have the next ticks add the edited ones among a part of the tasks."""
        if not self._unswept:
            low, high = tick.store.tasks.id_range()
            self._ranges_per_sweep = min((high - low) // (SWEEPS * IDS_PER_TICK) + 1, MOST_TICKS_PER_SWEEP)
            count = SWEEPS * self._ranges_per_sweep
            inner = [low + (high - low) * n // count for n in range(1, count)]
            self._unswept += pairwise([-LARGEST_ID, *inner, LARGEST_ID])
        self._ranges_due = min(self._ranges_due + self._ranges_per_sweep, len(self._unswept))

    def find_unfinished(self, tick: Tick) -> None:
        """Add the tasks whose unfinished runs are not in the queue.

        What has started is read at once, because it counts for the groups' limits.
        """
        for row in tick.store.runs.count_unfinished(tick.now + READ_AHEAD):
            if not self._queue.runs_of(row.task_id):
                self._tasks[row.task_id] = row.runs
                if row.started:
                    self._urgent.add(row.task_id)
        self._urgent.update(run.task.id for run in self._queue.places.holders())
        self.add_tasks(self._urgent, edited=False)

    # Reading.

    def read(self, tick: Tick) -> Rows:
        """Read the runs that changed or were found, some edited tasks, and some that are about to fire."""
        if self._ranges_due:
            self._ranges_due -= 1
            self.add_tasks(tick.store.tasks.edited(*self._unswept.popleft()))
        rows, found, self._found = Rows({}, [], [], set(), {}, [], []), self._found, []
        changed_runs = self._read_run_states(tick, rows)
        needed = {
            *self._due.take_unread(tick.now, TASKS_PER_TICK),
            *changed_runs,
            *(run.task_id for run in found),
        }
        with_runs = self._take_tasks(also=needed) | tick.quarantine.retried.keys()
        edited = with_runs & self._edited
        self._edited -= edited
        task_ids = {*with_runs, *needed, *self._prerequisites_in_memory(tick, edited)}
        tasks = {task.id: task for task in tick.read_tasks(task_ids)}
        whole = with_runs & tasks.keys()
        known = [run for pk in whole for run in self._queue.runs_of(pk)] + self._queue.places.holders(whole)
        found += [Suspect.of(run) for run in known if run.lane and run.state == State.PENDING]
        runs = _read_runs(tick, tasks, whole, changed_runs, found)
        if set_aside := task_ids & tick.quarantine.set_aside.keys():
            tasks = {pk: task for pk, task in tasks.items() if pk not in set_aside}
            runs = [run for run in runs if run.task.id in tasks]
        gone = {run.id for run in known if run.task.id in tasks} - {run.id for run in runs}
        rows.ended.update(dict.fromkeys(gone - tick.quarantine.held_runs.keys(), False))
        deleted = list(task_ids - set_aside - tasks.keys())
        return rows._replace(tasks=tasks, runs=runs, deleted=deleted, edited=edited)

    def _take_tasks(self, also: set[int]) -> set[int]:
        """The tasks to read with their runs now: the urgent ones, and the oldest as far as there is room.

        So are those that wait and are `also` being read for another reason.
        """
        taken, runs = set[int](), 0
        for task_id, size in self._tasks.items():
            if runs >= RUNS_PER_TICK or len(taken) >= TASKS_PER_TICK:
                break
            taken.add(task_id)
            runs += size
        taken |= (self._urgent | also) & self._tasks.keys()
        for task_id in taken:
            del self._tasks[task_id]
        self._urgent = set()
        return taken

    def _prerequisites_in_memory(self, tick: Tick, edited: set[int]) -> list[int]:
        """An edge changes its prerequisite too, but only the dependent's id is in the command."""
        task_ids = [
            edge.prerequisite_id for edge in tick.quarantine.read(edited, tick.store.tasks.edges_into)
        ]
        return [pk for pk in task_ids if pk in self._due or self._queue.runs_of(pk)]

    def _read_run_states(self, tick: Tick, rows: Rows) -> dict[int, list[int]]:
        """Sort the changed runs into `rows`. Returns, by task, the runs that must be read in full."""
        run_ids, self._runs = self._runs, []
        states, unfinished = tick.store.runs.status(run_ids), defaultdict(list)
        for run_id in run_ids:
            row = states.get(run_id)
            if not row or row.state not in UNFINISHED:
                rows.ended[run_id] = row is not None and row.state == State.COMPLETED
                if row and row.part is not None and run_id not in self._queue.runs:
                    self.add_tasks([row.task_id])  # its step may now be over
            elif row.state == State.RUNNING and self._queue.has_started(run_id):
                rows.claimed.append(run_id)
            elif row.state == State.PENDING and row.lane:
                rows.in_lanes.append(row)
            else:
                unfinished[row.task_id].append(run_id)
        return unfinished


def _read_runs(
    tick: Tick,
    tasks: dict[int, TaskRow],
    all_of: set[int],
    some_of: dict[int, list[int]],
    in_lanes: list[Suspect],
) -> list[RunRow]:
    """Of these tasks' unfinished runs: all of some that are in no lane, and those that are named."""
    store, until = tick.store.runs, tick.now + READ_AHEAD
    runs = tick.quarantine.read(all_of, lambda ids: store.unfinished({pk: tasks[pk] for pk in ids}, until))
    runs += tick.quarantine.read(
        some_of.keys() & tasks.keys(),
        lambda ids: store.read([run_id for pk in ids for run_id in some_of[pk]], tasks),
    )
    runs += tick.quarantine.read_runs(in_lanes, lambda run_ids: store.read(run_ids, tasks))
    return list({run.id: run for run in runs}.values())
