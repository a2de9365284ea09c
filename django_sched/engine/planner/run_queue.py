"""The unfinished runs, and what each is waiting for. In memory, and pure.

A run waits for its turn in its task, then for its time, then for its prerequisites, and then for a worker.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice

from django_sched.db.rows import NO_NOTE, Note, Phase, RunRow, TaskRow
from django_sched.engine.planner import policies
from django_sched.engine.planner.groups import Groups
from django_sched.engine.planner.heap import IndexedHeap
from django_sched.engine.planner.prerequisites import Waiting
from django_sched.engine.planner.ready import FreeWorkers, ReadyQueue
from django_sched.rules.states import OnFailure, State, WaitingFor

RECHECK = timedelta(seconds=1)
"""How often a run looks again for a prerequisite's run that the scheduler has yet to make."""


@dataclass(slots=True)
class TaskRuns:
    """The unfinished runs of one task.

    Runs with a key take no turns. Others that are neither in `line` nor `active` are deferred.
    """

    task: TaskRow
    runs: dict[int, RunRow] = field(default_factory=dict)
    line: list[tuple[datetime, int]] = field(default_factory=list)
    """The runs that wait for their turn, oldest first."""
    active: dict[int, RunRow] = field(default_factory=dict)
    """The runs whose turn it is."""


class RunQueue:
    def __init__(self, groups: Groups, executors: Container[str]) -> None:
        self.groups, self._executors = groups, executors
        self.clear()

    def clear(self) -> None:
        self.tasks: dict[int, TaskRuns] = {}
        self.runs: dict[int, RunRow] = {}
        self.ready = ReadyQueue(self.groups)
        self.timers = IndexedHeap[datetime]()
        self.unjudged: dict[int, RunRow] = {}
        """Waiting runs whose prerequisites must be looked at."""
        self.unrunnable: dict[int, RunRow] = {}
        """Runs that would be ready if their executor existed."""
        self.steps: dict[int, RunRow] = {}
        """Steps of fan-outs that need their parts, or whose parts may all have ended."""
        self.unnoted: dict[int, RunRow] = {}
        """Runs that may wait for something other than their rows say."""
        self._advancing: set[int] = set()
        self._waiting: dict[int, Waiting] = {}
        self._watchers = _Watchers()
        self._open_parts = Counter[tuple[int, datetime, str]]()

    def runs_of(self, task_id: int) -> Collection[RunRow]:
        return own.runs.values() if (own := self.tasks.get(task_id)) else ()

    def ahead(self, task_id: int) -> Collection[RunRow]:
        """The task's runs that count for its overlap policy."""
        if not (own := self.tasks.get(task_id)):
            return ()
        in_turn = [*own.active.values(), *(own.runs[run_id] for _at, run_id in own.line)]
        return [run for run in in_turn if not run.own_kwargs]

    def is_deferred(self, run_id: int) -> bool:
        run = self.runs.get(run_id)
        return bool(run and run.phase is not Phase.QUEUED and not self._has_turn(run))

    @property
    def has_work(self) -> bool:
        return bool(self._advancing or self.unjudged or self.unrunnable or self.steps)

    # Runs coming and going.

    def add(self, run: RunRow, now: datetime) -> None:
        task = run.task
        own = self.tasks.get(task.id) or self.tasks.setdefault(task.id, TaskRuns(task))
        self.runs[run.id] = own.runs[run.id] = run
        if run.part is not None:
            self._open_parts[run.step] += 1
        if run.sent or run.state == State.RUNNING:
            run.phase = Phase.STARTED
            if not run.key:
                own.active[run.id] = run
            self.groups.enter(run)
        elif run.key:
            self._begin_turn(run, now)
        elif run.due_at and policies.is_deferred(run, now):
            self._sleep(run, run.due_at)
        elif not (own.active or own.line):
            own.active[run.id] = run
            self._begin_turn(run, now)
        else:
            self._join_line(run)
        self.run_added(task.id)

    def remove(self, run: RunRow) -> None:
        own = self.tasks[run.task.id]
        del self.runs[run.id], own.runs[run.id]
        own.active.pop(run.id, None)
        self.unnoted.pop(run.id, None)
        if run.phase is Phase.QUEUED:
            del own.line[bisect_left(own.line, (run.scheduled_for, run.id))]
        elif run.phase in (Phase.READY, Phase.STARTED):
            self.ready.remove(run)
            self.unrunnable.pop(run.id, None)
        else:
            self._stop_waiting(run)
        if run.part is not None:
            self._close_part(run)
        if not own.runs:
            del self.tasks[run.task.id]
        elif own.line:
            self._advancing.add(run.task.id)

    def end(self, run_id: int, now: datetime, *, completed: bool = False) -> None:
        """Forget a run that has ended, and tell the runs that wait for it."""
        if run := self.runs.get(run_id):
            self.remove(run)
        self.groups.leave(run_id)
        for watcher in [self.runs[pk] for pk in self._watchers.of(("run", run_id))]:
            inputs, until = self._waiting[watcher.id]
            is_handler = any(each.edge.on_failure == OnFailure.ONLY for each in inputs)
            if completed and not (is_handler or watcher.id in self.unjudged):  # this needs no second look
                inputs = [each for each in inputs if not (each.run and each.run.id == run_id)]
                if inputs:
                    self._waiting[watcher.id], self.unnoted[watcher.id] = Waiting(inputs, until), watcher
                else:
                    self.wait(watcher, Waiting([], None), now)
            else:
                self.unjudged[watcher.id] = watcher

    def update(self, task: TaskRow, now: datetime) -> None:
        """Put a task's runs through its policies again, if those have changed."""
        if not (own := self.tasks.get(task.id)) or own.task[:-1] == task[:-1]:
            return
        runs = sorted(own.runs.values(), key=order_to_add)
        for run in runs:
            self.remove(run)
        for run in runs:
            run.task = task
            self.add(run, now)

    def task_edited(self, task_id: int) -> None:
        self.invalidate(
            [*map(self.runs.__getitem__, self._watchers.of(("task", task_id))), *self.runs_of(task_id)]
        )

    def run_added(self, task_id: int) -> None:
        if watchers := self._watchers.of(("new run", task_id)):
            self.invalidate(map(self.runs.__getitem__, watchers))

    def invalidate(self, runs: Iterable[RunRow]) -> None:
        """Have the prerequisites, or the parts, of these runs looked at again."""
        for run in runs:
            if run.phase is Phase.WAITING:
                self.unjudged[run.id] = run
            elif run.phase is Phase.FANNED_OUT:
                self.steps[run.id] = run

    # Runs moving on.

    def advance(self, now: datetime) -> None:
        """Move on the runs whose time or turn has come."""
        while (at := self.timers.first_key()) and at <= now:
            run = self.runs[self.timers.pop()]
            if run.phase is Phase.WAITING:
                self.unjudged[run.id] = run
            elif self._has_turn(run):
                self._begin_turn(run, now)
            else:
                self._join_line(run)
        while self._advancing:
            own = self.tasks.get(self._advancing.pop())
            while own and own.line:
                run = own.runs[own.line[0][1]]
                if own.active and not policies.may_join(run, own.active.values()):
                    break
                del own.line[0]
                own.active[run.id] = run
                self._begin_turn(run, now)

    def wait(self, run: RunRow, waiting: Waiting, now: datetime) -> None:
        """Let a run wait for these inputs, or go on if there are none."""
        own = self.tasks[run.task.id]
        self._stop_waiting(run)
        if not waiting.inputs:
            if self._has_turn(run):
                self._make_ready(run, now)
            else:
                self._join_line(run)
            return
        keys: list[Hashable] = []
        until = waiting.until
        for each in waiting.inputs:
            task_id = each.edge.prerequisite_id
            keys += [("task", task_id), ("run", each.run.id) if each.run else ("new run", task_id)]
            if each.is_late:
                until = min(until or now + RECHECK, now + RECHECK)
        self._watchers.watch(run.id, keys)
        self._waiting[run.id], self.unnoted[run.id] = waiting, run
        if until:
            self.timers.put(run.id, until)
        # Behind a retry that is only waiting, this run lets the later ones of its task go first too.
        deferred = any(each.run and self.is_deferred(each.run.id) for each in waiting.inputs)
        if deferred and not policies.in_backlog(run) and run.id in own.active:
            del own.active[run.id]
            self._advancing.add(run.task.id)
            self.invalidate(map(self.runs.__getitem__, self._watchers.of(("run", run.id))))

    def take(self, free: FreeWorkers) -> list[RunRow]:
        """The runs to start, best first. Those for remote executors are marked as sent."""
        runs = self.ready.take(free)
        for run in runs:
            run.phase = Phase.STARTED
            self.unnoted.pop(run.id, None)
            if run.task.executor in free.total:
                run.state = State.RUNNING
            else:
                run.sent = True
        return runs

    def changed_notes(self, most: int) -> list[RunRow]:
        """The runs that wait for something other than their rows say. Quick runs have started before this."""
        changed = []
        for run in list(islice(self.unnoted.values(), most)):
            del self.unnoted[run.id]
            if run.id not in self.unjudged and (note := self._note_for(run)) != run.note:
                run.note = note
                changed.append(run)
        return changed

    def _note_for(self, run: RunRow) -> Note:
        """What the run is waiting for."""
        own = self.tasks[run.task.id]
        if run.phase is Phase.QUEUED:
            place = bisect_left(own.line, (run.scheduled_for, run.id))
            ahead = own.line[place - 1][1] if place else next(iter(own.active), None)
            return Note(WaitingFor.TURN.value, None, run.task.id, ahead)
        if run.phase is Phase.EARLY:
            return Note(WaitingFor.TIME.value)
        if run.phase is Phase.FANNED_OUT:
            return Note(WaitingFor.PARTS.value)
        if waiting := self._waiting.get(run.id):
            first = waiting.inputs[0]
            cause = first.edge.prerequisite_id, first.run.id if first.run else None
            return Note(WaitingFor.PREREQUISITE.value, waiting.until, *cause)
        return Note(WaitingFor.GROUP.value) if self.groups.room(run.task.group) <= 0 else NO_NOTE

    def rotate(self, runs: int) -> list[int]:
        """Tasks with about this many runs in all: those that were last returned longest ago."""
        task_ids = []
        for task_id, own in self.tasks.items():
            task_ids.append(task_id)
            if (runs := runs - len(own.runs)) <= 0:
                break
        for task_id in task_ids:
            self.tasks[task_id] = self.tasks.pop(task_id)
        return task_ids

    def _has_turn(self, run: RunRow) -> bool:
        return bool(run.key) or run.id in self.tasks[run.task.id].active

    def _close_part(self, part: RunRow) -> None:
        self._open_parts[step := part.step] -= 1
        if not self._open_parts[step]:
            del self._open_parts[step]
            self.invalidate(map(self.runs.__getitem__, self._watchers.of(step)))

    def _join_line(self, run: RunRow) -> None:
        run.phase, self.unnoted[run.id] = Phase.QUEUED, run
        insort(self.tasks[run.task.id].line, (run.scheduled_for, run.id))
        self._advancing.add(run.task.id)

    def _sleep(self, run: RunRow, until: datetime) -> None:
        run.phase, self.unnoted[run.id] = Phase.EARLY, run
        self.timers.put(run.id, until)

    def _begin_turn(self, run: RunRow, now: datetime) -> None:
        if run.due_at and run.due_at > now:
            self._sleep(run, run.due_at)
        elif run.task.has_prerequisites and not run.ignore_prerequisites and run.parts is None:
            run.phase, run.waiting_since = Phase.WAITING, run.waiting_since or now
            self.unjudged[run.id] = run
        else:
            self._make_ready(run, now)

    def _make_ready(self, run: RunRow, now: datetime) -> None:
        if run.parts is not None or (run.task.source and run.part is None):
            run.phase, self.steps[run.id], self.unnoted[run.id] = Phase.FANNED_OUT, run, run
            self._watchers.watch(run.id, [run.step])
            return
        run.phase, run.waiting_since = Phase.READY, now
        if run.task.executor not in self._executors:
            self.unrunnable[run.id] = run
            return
        self.ready.add(run)
        if run.note is not NO_NOTE or run.task.group in self.groups.limits:
            self.unnoted[run.id] = run

    def _stop_waiting(self, run: RunRow) -> None:
        self.unjudged.pop(run.id, None)
        self.steps.pop(run.id, None)
        self._waiting.pop(run.id, None)
        self.timers.discard(run.id)
        self._watchers.forget(run.id)


def order_to_add(run: RunRow) -> tuple[bool, datetime, int]:
    """The first of a task's runs to be added gets the turn, so those that have started come first."""
    return not (run.sent or run.state == State.RUNNING), run.scheduled_for, run.id


class _Watchers:
    """Which waiting runs care about what."""

    def __init__(self) -> None:
        self._watchers: dict[Hashable, set[int]] = {}
        self._watched: dict[int, set[Hashable]] = {}

    def of(self, key: Hashable) -> Collection[int]:
        return self._watchers.get(key, ())

    def watch(self, run_id: int, keys: Iterable[Hashable]) -> None:
        self._watched[run_id] = set(keys)
        for key in self._watched[run_id]:
            self._watchers.setdefault(key, set()).add(run_id)

    def forget(self, run_id: int) -> None:
        for key in self._watched.pop(run_id, ()):
            self._watchers[key].discard(run_id)
            if not self._watchers[key]:
                del self._watchers[key]
