"""The runs that lack only a worker, and the order in which they get one. In memory, and pure."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django_sched.db.rows import RunRow
from django_sched.engine.planner import policies
from django_sched.engine.planner.groups import Groups
from django_sched.engine.planner.heap import IndexedHeap
from django_sched.rules.states import Trigger

SENT_PER_TURN = 500

LaneKey = tuple[str, str, int, str, bool]
"""Executor, limited group, priority, action, and whether the runs are a backlog."""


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
    """The highest priority goes first; then the lane with the fewest jobs running; then they take turns."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.has_more_to_send = False
        self._runs: dict[int, RunRow] = {}
        self._lane_of: dict[int, Lane] = {}
        self._lanes: dict[LaneKey, Lane] = {}
        self._by_id: dict[int, Lane] = {}
        self._order = defaultdict[str, IndexedHeap[tuple[int, int, int]]](IndexedHeap)
        self._numbers = itertools.count()

    @property
    def size(self) -> int:
        return len(self._runs)

    def add(self, run: RunRow) -> None:
        task = run.task
        backlog = (run.trigger != Trigger.SCHEDULE and policies.in_backlog(run)) or bool(run.key)
        key = (
            task.executor,
            task.group if task.group in self._groups.limits else "",
            task.priority,
            task.action,
            backlog,
        )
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
        room = {executor: free.total.get(executor, SENT_PER_TURN) for executor in self._order}
        slots: dict[Hashable, int] = {}
        taken: list[RunRow] = []
        blocked = []
        while heads := [
            head for name, order in self._order.items() if room[name] > 0 and (head := order.peek())
        ]:
            rank, lane_id = min(heads)
            lane = self._by_id[lane_id]
            executor, group, _priority, action, _backlog = lane.key
            kind, count = free.slots(executor, action) if executor in free.total else (None, SENT_PER_TURN)
            most = min(room[executor], slots.setdefault(kind, count) if kind else count, len(lane.waiting))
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
        executor, _group, priority = lane.key[:3]
        if lane.waiting:
            self._order[executor].put(lane.id, (-priority, lane.running, next(self._numbers)))
            return
        self._order[executor].discard(lane.id)
        if not lane.running:
            del self._lanes[lane.key], self._by_id[lane.id]
