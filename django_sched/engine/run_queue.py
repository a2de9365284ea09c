"""The unfinished runs, and what each is waiting for. In memory, and pure.

A run waits for its turn in its task, then for its time, then for its prerequisites, and then for a worker.
"""

import sys
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import count, islice
from typing import NamedTuple

from django_sched.rules import policies
from django_sched.rules.heap import IndexedHeap
from django_sched.rules.prerequisites import Waiting
from django_sched.rules.rows import NO_WAIT_REASON, Phase, RunRow, TaskRow, WaitReason
from django_sched.rules.states import OnFailure, State, Trigger, WaitingFor

RECHECK = timedelta(seconds=1)
"""How often a run looks again for a prerequisite's run that the scheduler has yet to make."""
SENT_PER_TICK = 500


class Groups:
    """The places that runs take under `GROUP_LIMITS`.

    A started run keeps its place until it has ended, even if its task is deleted or set aside.
    """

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


class LaneKey(NamedTuple):
    executor: str
    limited_group: str
    priority: int
    action: str
    is_backlog: bool


class FreeWorkers(NamedTuple):
    total: Mapping[str, int]
    """By local executor."""
    slots: Callable[[str, str], tuple[Hashable, int]]
    """For an executor and an action: which slots its jobs take, and how many of them are free."""


@dataclass(slots=True)
class Lane:
    """Runs that compete for workers as one, so that a pile of them does not hold up another lane."""

    id: int
    key: LaneKey
    waiting: IndexedHeap[datetime] = field(default_factory=IndexedHeap)
    running: int = 0


class ReadyQueue:
    """The runs that lack only a worker, and the order in which they get one.

    The highest priority goes first; then the lane with the fewest jobs running; then they take turns.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.has_more_to_send = False
        self._runs: dict[int, RunRow] = {}
        self._lane_of: dict[int, Lane] = {}
        self._lanes: dict[LaneKey, Lane] = {}
        self._by_id: dict[int, Lane] = {}
        self._order = defaultdict[str, IndexedHeap[tuple[int, int, int]]](IndexedHeap)
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, run: RunRow) -> None:
        task = run.task
        backlog = (run.trigger != Trigger.SCHEDULE and policies.in_backlog(run)) or bool(run.key)
        group = task.group if task.group in self._groups.limits else ""
        key = LaneKey(task.executor, group, task.priority, task.action, backlog)
        if not (lane := self._lanes.get(key)):
            lane = Lane(next(self._numbers), key)
            self._lanes[key] = self._by_id[lane.id] = lane
        self._runs[run.id], self._lane_of[run.id] = run, lane
        lane.waiting.put(run.id, run.due_at or run.scheduled_for)
        if len(lane.waiting) == 1:
            self._requeue(lane)

    def remove(self, run: RunRow) -> None:
        """Forget a run that has ended, or can no longer start."""
        if lane := self._lane_of.pop(run.id, None):
            if self._runs.pop(run.id, None):
                lane.waiting.discard(run.id)
            else:
                lane.running -= 1
            self._requeue(lane)

    def take(self, free: FreeWorkers) -> list[RunRow]:
        """The runs to start, best first."""
        room = {executor: free.total.get(executor, SENT_PER_TICK) for executor in self._order}
        slots: dict[Hashable, int] = {}
        taken: list[RunRow] = []
        blocked = []
        while heads := [
            head for name, order in self._order.items() if room[name] > 0 and (head := order.peek())
        ]:
            rank, lane_id = min(heads)
            lane = self._by_id[lane_id]
            executor, group, _priority, action, _backlog = lane.key
            kind, free_slots = (
                free.slots(executor, action) if executor in free.total else (None, SENT_PER_TICK)
            )
            most = min(
                room[executor], slots.setdefault(kind, free_slots) if kind else free_slots, len(lane.waiting)
            )
            if group:
                most = min(most, self._groups.room(group))
            if most <= 0:
                self._order[executor].discard(lane_id)
                blocked.append((executor, lane_id, rank))
                continue
            has_rivals = len(self._order[executor]) > 1 or (group and len(heads) > 1)
            runs = [self._runs.pop(lane.waiting.pop()) for _ in range(1 if has_rivals else most)]
            for run in runs if group else ():
                self._groups.enter(run)
            if kind:
                slots[kind] -= len(runs)
            lane.running += len(runs)
            room[executor] -= len(runs)
            self._requeue(lane)
            taken += runs
        for executor, lane_id, rank in blocked:
            self._order[executor].put(lane_id, rank)
        self.has_more_to_send = any(room[name] <= 0 for name in room if name not in free.total)
        return taken

    def longest_wait(self, now: datetime) -> float:
        """Seconds that the first run of any lane has waited for a worker."""
        firsts = [self._runs[first[1]] for lane in self._lanes.values() if (first := lane.waiting.peek())]
        since = [run.waiting_since or now for run in firsts if self._groups.room(run.task.group) > 0]
        return max(0.0, (now - min(since, default=now)).total_seconds())

    def _requeue(self, lane: Lane) -> None:
        """Put the lane behind those that are as urgent and as busy."""
        executor, priority = lane.key.executor, lane.key.priority
        if lane.waiting:
            self._order[executor].put(lane.id, (-priority, lane.running, next(self._numbers)))
            return
        self._order[executor].discard(lane.id)
        if not lane.running:
            del self._lanes[lane.key], self._by_id[lane.id]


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
        self._tasks: dict[int, TaskRuns] = {}
        self.runs: dict[int, RunRow] = {}
        self._ready = ReadyQueue(self.groups)
        self._timers = IndexedHeap[datetime]()
        self._unjudged: dict[int, RunRow] = {}
        """Waiting runs whose prerequisites must be looked at."""
        self._unrunnable: dict[int, RunRow] = {}
        """Runs that would be ready if their executor existed."""
        self._steps: dict[int, RunRow] = {}
        """Steps of fan-outs that need their parts, or whose parts may all have ended."""
        self._unshown: dict[int, RunRow] = {}
        """Runs that may wait for something other than their rows say."""
        self._advancing: set[int] = set()
        self._waiting: dict[int, Waiting] = {}
        self._watchers = _Watchers()
        self._open_parts = Counter[tuple[int, datetime, str]]()

    def runs_of(self, task_id: int) -> Collection[RunRow]:
        return own.runs.values() if (own := self._tasks.get(task_id)) else ()

    def ahead(self, task_id: int) -> Collection[RunRow]:
        """The task's runs that count for its overlap policy."""
        if not (own := self._tasks.get(task_id)):
            return ()
        in_turn = [*own.active.values(), *(own.runs[run_id] for _at, run_id in own.line)]
        return [run for run in in_turn if not run.own_kwargs]

    def is_deferred(self, run_id: int) -> bool:
        run = self.runs.get(run_id)
        return bool(run and run.phase is not Phase.QUEUED and not self._has_turn(run))

    @property
    def has_work(self) -> bool:
        return bool(self._advancing or self._unjudged or self._unrunnable or self._steps)

    @property
    def has_more_to_send(self) -> bool:
        return self._ready.has_more_to_send

    @property
    def has_unshown_waits(self) -> bool:
        return bool(self._unshown)

    def has_started(self, run_id: int) -> bool:
        return run_id in self.runs and self.runs[run_id].phase is Phase.STARTED

    def next_time(self) -> datetime | None:
        return self._timers.first_key()

    def backlog(self, now: datetime) -> tuple[int, float]:
        """How many runs lack only a worker, and the longest that one has waited, in seconds."""
        return len(self._ready), self._ready.longest_wait(now)

    def waits(self) -> dict[int, datetime]:
        """Since when each run has waited for its prerequisites."""
        waiting = (run for run in self.runs.values() if run.phase is Phase.WAITING)
        return {run.id: run.waiting_since for run in waiting if run.waiting_since}

    def unrunnable(self) -> list[RunRow]:
        return list(self._unrunnable.values())

    def unjudged(self, most: int) -> list[RunRow]:
        return list(islice(self._unjudged.values(), most))

    # Runs coming and going.

    def add(self, run: RunRow, now: datetime) -> None:
        task = run.task
        own = self._tasks.get(task.id) or self._tasks.setdefault(task.id, TaskRuns(task))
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
        own = self._tasks[run.task.id]
        del self.runs[run.id], own.runs[run.id]
        own.active.pop(run.id, None)
        self._unshown.pop(run.id, None)
        if run.phase is Phase.QUEUED:
            del own.line[bisect_left(own.line, (run.scheduled_for, run.id))]
        elif run.phase in (Phase.READY, Phase.STARTED):
            self._ready.remove(run)
            self._unrunnable.pop(run.id, None)
        else:
            self._stop_waiting(run)
        if run.part is not None:
            self._close_part(run)
        if not own.runs:
            del self._tasks[run.task.id]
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
            if completed and not (is_handler or watcher.id in self._unjudged):  # this needs no second look
                inputs = [each for each in inputs if not (each.run and each.run.id == run_id)]
                if inputs:
                    self._waiting[watcher.id], self._unshown[watcher.id] = Waiting(inputs, until), watcher
                else:
                    self.wait(watcher, Waiting([], None), now)
            else:
                self._unjudged[watcher.id] = watcher

    def update(self, task: TaskRow, now: datetime) -> None:
        """Put a task's runs through its policies again, if those have changed."""
        if not (own := self._tasks.get(task.id)) or own.task[:-1] == task[:-1]:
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
                self._unjudged[run.id] = run
            elif run.phase is Phase.FANNED_OUT:
                self._steps[run.id] = run

    # Runs moving on.

    def advance(self, now: datetime) -> None:
        """Move on the runs whose time or turn has come."""
        while (at := self._timers.first_key()) and at <= now:
            run = self.runs[self._timers.pop()]
            if run.phase is Phase.WAITING:
                self._unjudged[run.id] = run
            elif self._has_turn(run):
                self._begin_turn(run, now)
            else:
                self._join_line(run)
        while self._advancing:
            own = self._tasks.get(self._advancing.pop())
            while own and own.line:
                run = own.runs[own.line[0][1]]
                if own.active and not policies.may_join(run, own.active.values()):
                    break
                del own.line[0]
                own.active[run.id] = run
                self._begin_turn(run, now)

    def wait(self, run: RunRow, waiting: Waiting, now: datetime) -> None:
        """Let a run wait for these inputs, or go on if there are none."""
        own = self._tasks[run.task.id]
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
        self._waiting[run.id], self._unshown[run.id] = waiting, run
        if until:
            self._timers.put(run.id, until)
        # Behind a retry that is only waiting, this run lets the later ones of its task go first too.
        deferred = any(each.run and self.is_deferred(each.run.id) for each in waiting.inputs)
        if deferred and not policies.in_backlog(run) and run.id in own.active:
            del own.active[run.id]
            self._advancing.add(run.task.id)
            self.invalidate(map(self.runs.__getitem__, self._watchers.of(("run", run.id))))

    def take(self, free: FreeWorkers) -> list[RunRow]:
        """The runs to start, best first. Those for remote executors are marked as sent."""
        runs = self._ready.take(free)
        for run in runs:
            run.phase = Phase.STARTED
            self._unshown.pop(run.id, None)
            if run.task.executor in free.total:
                run.state = State.RUNNING
            else:
                run.sent = True
        return runs

    def take_step(self) -> RunRow | None:
        """A step of a fan-out that has to be looked at."""
        return self._steps.pop(next(iter(self._steps))) if self._steps else None

    def mark_running(self, run_ids: Iterable[int]) -> None:
        """Remote workers have claimed these runs. Some may have left the queue since that was read."""
        for run_id in self.runs.keys() & run_ids:
            self.runs[run_id].state = State.RUNNING

    def changed_waits(self, most: int) -> list[RunRow]:
        """The runs that wait for something other than their rows say. Quick runs have started before this."""
        changed = []
        for run in list(islice(self._unshown.values(), most)):
            del self._unshown[run.id]
            if run.id not in self._unjudged and (note := self._wait_reason(run)) != run.wait_reason:
                run.wait_reason = note
                changed.append(run)
        return changed

    def _wait_reason(self, run: RunRow) -> WaitReason:
        """What the run is waiting for."""
        own = self._tasks[run.task.id]
        if run.phase is Phase.QUEUED:
            place = bisect_left(own.line, (run.scheduled_for, run.id))
            ahead = own.line[place - 1][1] if place else next(iter(own.active), None)
            return WaitReason(WaitingFor.TURN.value, None, run.task.id, ahead)
        if run.phase is Phase.EARLY:
            return WaitReason(WaitingFor.TIME.value)
        if run.phase is Phase.FANNED_OUT:
            return WaitReason(WaitingFor.PARTS.value)
        if waiting := self._waiting.get(run.id):
            first = waiting.inputs[0]
            cause = first.edge.prerequisite_id, first.run.id if first.run else None
            return WaitReason(WaitingFor.PREREQUISITE.value, waiting.until, *cause)
        return WaitReason(WaitingFor.GROUP.value) if self.groups.room(run.task.group) <= 0 else NO_WAIT_REASON

    def rotate(self, runs: int) -> list[int]:
        """Tasks with about this many runs in all: those that were last returned longest ago."""
        task_ids = []
        for task_id, own in self._tasks.items():
            task_ids.append(task_id)
            if (runs := runs - len(own.runs)) <= 0:
                break
        for task_id in task_ids:
            self._tasks[task_id] = self._tasks.pop(task_id)
        return task_ids

    def _has_turn(self, run: RunRow) -> bool:
        return bool(run.key) or run.id in self._tasks[run.task.id].active

    def _close_part(self, part: RunRow) -> None:
        self._open_parts[step := part.step] -= 1
        if not self._open_parts[step]:
            del self._open_parts[step]
            self.invalidate(map(self.runs.__getitem__, self._watchers.of(step)))

    def _join_line(self, run: RunRow) -> None:
        run.phase, self._unshown[run.id] = Phase.QUEUED, run
        insort(self._tasks[run.task.id].line, (run.scheduled_for, run.id))
        self._advancing.add(run.task.id)

    def _sleep(self, run: RunRow, until: datetime) -> None:
        run.phase, self._unshown[run.id] = Phase.EARLY, run
        self._timers.put(run.id, until)

    def _begin_turn(self, run: RunRow, now: datetime) -> None:
        if run.due_at and run.due_at > now:
            self._sleep(run, run.due_at)
        elif run.task.has_prerequisites and not run.ignore_prerequisites and run.parts is None:
            run.phase, run.waiting_since = Phase.WAITING, run.waiting_since or now
            self._unjudged[run.id] = run
        else:
            self._make_ready(run, now)

    def _make_ready(self, run: RunRow, now: datetime) -> None:
        if run.parts is not None or (run.task.source and run.part is None):
            run.phase, self._steps[run.id], self._unshown[run.id] = Phase.FANNED_OUT, run, run
            self._watchers.watch(run.id, [run.step])
            return
        run.phase, run.waiting_since = Phase.READY, now
        if run.task.executor not in self._executors:
            self._unrunnable[run.id] = run
            return
        self._ready.add(run)
        if run.wait_reason is not NO_WAIT_REASON or run.task.group in self.groups.limits:
            self._unshown[run.id] = run

    def _stop_waiting(self, run: RunRow) -> None:
        self._unjudged.pop(run.id, None)
        self._steps.pop(run.id, None)
        self._waiting.pop(run.id, None)
        self._timers.discard(run.id)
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
