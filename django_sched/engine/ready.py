"""Which of the runs that are ready get a worker, within their groups' limits and rates. Pure."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple

from django_sched import conf
from django_sched.rules import policies
from django_sched.rules.heap import IndexedHeap
from django_sched.rules.rows import RunRow
from django_sched.rules.states import State, Trigger, WaitingFor

SENT_PER_TICK = 500
NOT_YET = datetime.max.replace(tzinfo=UTC)

StartKey = tuple[int, int]
"""A run's id and its snoozes, since each call of its job is a start."""


class Rates:
    """The starts that count for `RATE_LIMITS`, and when each stops counting.

    A run counts from when it is taken until a whole window after its job has started. So if remote workers
    are slow to claim five runs under "5/s", no sixth is sent meanwhile, and they cannot start in a bunch.
    The same goes for local workers that are slow to boot, of which `seconds_running` tells.
    """

    def __init__(self, limits: Mapping[str, conf.Rate], seconds_running: Callable[[int, int], float]) -> None:
        self.limits, self._seconds_running = limits, seconds_running
        self.clear()

    def clear(self) -> None:
        self._starts = {group: IndexedHeap[StartKey, datetime]() for group in self.limits}

    def is_full(self, group: str) -> bool:
        return group in self.limits and self.room(group) <= 0

    def room(self, group: str) -> int:
        return self.limits[group].starts - len(self._starts[group]) if group in self.limits else sys.maxsize

    def reserve(self, group: str, key: StartKey) -> None:
        if group in self.limits:
            self._starts[group].put(key, NOT_YET)

    def started(self, group: str, key: StartKey, at: datetime) -> None:
        if group in self.limits:
            self._starts[group].put(key, at + timedelta(seconds=self.limits[group].seconds))

    def is_reserved(self, group: str, key: StartKey) -> bool:
        return group in self.limits and self._starts[group].key_of(key) == NOT_YET

    def expire(self, now: datetime) -> None:
        for group, starts in self._starts.items():
            while (at := starts.first_key()) and at <= now:
                key = starts.pop()
                if (left := self.limits[group].seconds - self._seconds_running(*key)) > 0.001:
                    starts.put(key, now + timedelta(seconds=left))

    def next_room(self) -> datetime | None:
        times = (starts.first_key() for group, starts in self._starts.items() if self.is_full(group))
        return min((at for at in times if at and at != NOT_YET), default=None)


class Place(NamedTuple):
    group: str
    lock: str
    run: RunRow | None
    """None if its task was deleted before this process led."""


class Places:
    """What started runs take up: room in their groups, and their locks.

    A run keeps its place until it has ended, even if its task is deleted or set aside.
    """

    def __init__(self, limits: Mapping[str, int], rates: Rates) -> None:
        self._limits, self.rates = limits, rates
        self.limited = {*limits, *rates.limits}
        self._places: dict[int, Place] = {}
        self._taken, self._locks = Counter[str](), dict[str, int]()
        self._deadlines: dict[int, datetime] = {}

    def room(self, group: str) -> int:
        free = self._limits[group] - self._taken[group] if group in self._limits else sys.maxsize
        return min(free, self.rates.room(group))

    def why_full(self, group: str) -> str:
        if self.room(group) > 0:
            return ""
        return WaitingFor.RATE.value if self.rates.is_full(group) else WaitingFor.GROUP.value

    def holder_of(self, lock: str) -> int | None:
        return self._locks.get(lock)

    def holders(self, task_ids: Container[int] | None = None) -> list[RunRow]:
        """The runs that have a place: all, or those of these tasks."""
        runs = [place.run for place in self._places.values() if place.run]
        return [run for run in runs if task_ids is None or run.task.id in task_ids]

    def enter(self, run: RunRow, now: datetime) -> None:
        self.leave(run.id, now)
        if run.lock or run.task.group in self.limited:
            self._take(run.id, Place(run.task.group, run.lock, run))
            if run.state == State.PENDING:
                self.rates.reserve(run.task.group, (run.id, run.snoozes))

    def keep_place(self, run_id: int, group: str, lock: str, deadline: datetime) -> None:
        self._take(run_id, Place(group, lock, None))
        self._deadlines[run_id] = deadline

    def started(self, run_id: int, at: datetime) -> None:
        """Its job started at this time, or before."""
        if (place := self._places.get(run_id)) and place.run:
            self.rates.started(place.group, (run_id, place.run.snoozes), at)

    def leave(self, run_id: int, now: datetime) -> str:
        """Returns the lock that this frees, if any."""
        if not (place := self._places.get(run_id)):
            return ""
        if place.run and self.rates.is_reserved(place.group, (run_id, place.run.snoozes)):
            self.started(run_id, now)  # a remote worker may have run it before we heard of its claim
        del self._places[run_id]
        self._taken[place.group] -= 1
        self._deadlines.pop(run_id, None)
        if self._locks.get(place.lock) == run_id:
            del self._locks[place.lock]
        return place.lock

    def tasks_deleted(self, task_ids: Container[int], now: datetime, deadline: datetime) -> None:
        """Their running jobs keep their places until their owners report, or at most until the deadline."""
        for run in self.holders(task_ids):
            self._deadlines.setdefault(run.id, deadline if run.state == State.RUNNING else now)

    def overdue(self, now: datetime) -> list[int]:
        return [run_id for run_id, deadline in self._deadlines.items() if deadline <= now]

    def _take(self, run_id: int, place: Place) -> None:
        self._places[run_id] = place
        self._taken[place.group] += 1
        if place.lock:
            self._locks[place.lock] = run_id


class FreeWorkers(NamedTuple):
    total: Mapping[str, int]
    """By local executor."""
    slots: Callable[[str, str], tuple[Hashable, int]]
    """For an executor and an action: which slots its jobs take, and how many of them are free."""


class ShareKey(NamedTuple):
    executor: str
    limited_group: str
    priority: int
    action: str
    is_backlog: bool


@dataclass(slots=True)
class Share:
    """Runs that compete for workers as one, so that a pile of them does not hold up the others."""

    key: ShareKey
    waiting: IndexedHeap[int, datetime] = field(default_factory=IndexedHeap)
    running: int = 0


class ReadyQueue:
    """The highest priority goes first; then the share with the fewest jobs running; then they take turns."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self.has_more_to_send = False
        self._runs: dict[int, RunRow] = {}
        self._share_of: dict[int, Share] = {}
        self._shares: dict[ShareKey, Share] = {}
        self._order = defaultdict[str, IndexedHeap[ShareKey, tuple[int, int, int]]](IndexedHeap)
        self._turns = count()

    def __len__(self) -> int:
        return len(self._runs)

    def add(self, run: RunRow) -> None:
        task = run.task
        backlog = bool(run.key) or (run.trigger != Trigger.SCHEDULE and policies.in_backlog(run))
        group = task.group if task.group in self._places.limited else ""
        priority = task.priority if run.priority is None else run.priority
        key = ShareKey(run.executor or task.executor, group, priority, task.action, backlog)
        share = self._shares.get(key) or self._shares.setdefault(key, Share(key))
        self._runs[run.id], self._share_of[run.id] = run, share
        share.waiting.put(run.id, run.due_at or run.scheduled_for)
        if len(share.waiting) == 1:
            self._requeue(share)

    def remove(self, run: RunRow) -> None:
        """Forget a run that has ended, or can no longer start."""
        if share := self._share_of.pop(run.id, None):
            if self._runs.pop(run.id, None):
                share.waiting.discard(run.id)
            else:
                share.running -= 1
            self._requeue(share)

    def take(self, free: FreeWorkers, now: datetime) -> list[RunRow]:
        """The runs to start, best first."""
        room = {executor: free.total.get(executor, SENT_PER_TICK) for executor in self._order}
        used = Counter[Hashable]()
        taken, blocked = [], []
        while heads := [
            head for name, order in self._order.items() if room[name] > 0 and (head := order.peek())
        ]:
            rank, key = min(heads)
            share, executor, group = self._shares[key], key.executor, key.limited_group
            kind, slots = (
                free.slots(executor, key.action) if executor in free.total else (executor, SENT_PER_TICK)
            )
            most = min(room[executor], slots - used[kind], len(share.waiting), self._places.room(group))
            if most <= 0:
                self._order[executor].discard(key)
                blocked.append((rank, key))
                continue
            has_rivals = len(self._order[executor]) > 1 or (group and len(heads) > 1)
            runs = [self._runs.pop(share.waiting.pop()) for _ in range(1 if has_rivals else most)]
            for run in runs:
                if group or run.lock:
                    self._places.enter(run, now)
            used[kind] += len(runs)
            room[executor] -= len(runs)
            share.running += len(runs)
            self._requeue(share)
            taken += runs
        for rank, key in blocked:
            self._order[key.executor].put(key, rank)
        self.has_more_to_send = any(room[name] <= 0 for name in room if name not in free.total)
        return taken

    def longest_wait(self, now: datetime) -> float:
        """Seconds that the first run of any share has waited for a worker."""
        firsts = [self._runs[first[1]] for share in self._shares.values() if (first := share.waiting.peek())]
        since = [run.waiting_since or now for run in firsts if self._places.room(run.task.group) > 0]
        return max(0.0, (now - min(since, default=now)).total_seconds())

    def _requeue(self, share: Share) -> None:
        """Put the share behind those that are as urgent and as busy."""
        key = share.key
        if share.waiting:
            self._order[key.executor].put(key, (-key.priority, share.running, next(self._turns)))
            return
        self._order[key.executor].discard(key)
        if not share.running:
            del self._shares[key]
