"""The unfinished runs that are in memory, and what each is waiting for. Pure.

A run waits for its turn in its task, then for its time, its prerequisites, its key, its lock and a worker.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched.engine.ready import FreeWorkers, Places, ReadyQueue
from django_sched.rules import policies
from django_sched.rules.heap import IndexedHeap
from django_sched.rules.prerequisites import Waiting
from django_sched.rules.rows import NO_WAIT_REASON, Phase, RunRow, TaskRow, WaitReason
from django_sched.rules.states import OnFailure, State, WaitingFor

RUNNING = State.RUNNING.value
RECHECK = timedelta(seconds=1)
"""How often a run looks again for a prerequisite's run that the scheduler has yet to make."""
MOST_IN_LANE = 1_000
"""With this many of its lane ready, a follower that becomes ready goes back to being a row."""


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
    def __init__(self, places: Places, executors: Container[str]) -> None:
        self.places, self._executors = places, executors
        self._tasks: dict[int, TaskRuns] = {}
        self.runs: dict[int, RunRow] = {}
        self._ready = ReadyQueue(places)
        self._timers = IndexedHeap[int, datetime]()
        self._unjudged: dict[int, RunRow] = {}
        """Waiting runs whose prerequisites must be looked at."""
        self._unrunnable: dict[RunRow, str] = {}
        """Runs that can never start, and why."""
        self._steps: dict[int, RunRow] = {}
        """Steps of fan-outs that need their parts, or whose parts may all have ended."""
        self._unshown: dict[int, RunRow] = {}
        """Runs that may wait for something other than their rows say."""
        self._advancing: set[int] = set()
        self._waiting: dict[int, Waiting] = {}
        self._watchers = _Watchers()
        self._key_holders: dict[tuple[int, str], RunRow] = {}
        self._lock_holders: dict[str, RunRow] = {}
        """The run that each lock was given to. It may still lack a worker."""
        self._lock_waiters: dict[str, set[RunRow]] = {}
        self._unsettled_locks: dict[str, None] = {}
        """Those that may be free, or have new waiters. It is an ordered set."""
        self._lane_of: dict[RunRow, str] = {}
        """The runs with a key that lack only their lock or a worker. They take up their lane's room."""
        self._lane_sizes = Counter[str]()
        self._shortened_lanes: set[str] = set()
        self._surplus: list[RunRow] = []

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
        to_plan = self._unjudged, self._unrunnable, self._steps, self._unsettled_locks, self._surplus
        return bool(self._advancing) or any(to_plan)

    @property
    def has_more_to_send(self) -> bool:
        return self._ready.has_more_to_send

    @property
    def has_unshown_waits(self) -> bool:
        return bool(self._unshown)

    def has_started(self, run_id: int) -> bool:
        return run_id in self.runs and self.runs[run_id].phase is Phase.STARTED

    def next_time(self) -> datetime | None:
        return min(filter(None, [self._timers.first_key(), self.places.rates.next_room()]), default=None)

    def backlog(self, now: datetime) -> tuple[int, float]:
        """How many runs lack only a worker, and the longest that one has waited, in seconds."""
        return len(self._ready), self._ready.longest_wait(now)

    def waits(self) -> dict[int, datetime]:
        """Since when each run has waited for its prerequisites."""
        waiting = (run for run in self.runs.values() if run.phase is Phase.WAITING)
        return {run.id: run.waiting_since for run in waiting if run.waiting_since}

    def unrunnable(self) -> dict[RunRow, str]:
        return dict(self._unrunnable)

    def unjudged(self, most: int) -> list[RunRow]:
        return list(islice(self._unjudged.values(), most))

    # Lanes.

    @property
    def lanes(self) -> int:
        return len(self._lane_sizes)

    def waiting_in(self, lane: str) -> int:
        return self._lane_sizes[lane]

    def lane_shortened(self, lane: str) -> None:
        self._shortened_lanes.add(lane)

    def take_shortened_lanes(self) -> set[str]:
        lanes, self._shortened_lanes = self._shortened_lanes, set()
        return lanes

    def take_surplus(self) -> list[RunRow]:
        """Runs that have left memory because their lanes were full."""
        runs, self._surplus = self._surplus, []
        return runs

    # Locks.

    def check_lock(self, lock: str) -> None:
        """Runs that are not in memory may wait for it."""
        if lock and not self.holder_of(lock):
            self._unsettled_locks[lock] = None

    def holder_of(self, lock: str) -> int | None:
        return run.id if (run := self._lock_holders.get(lock)) else self.places.holder_of(lock)

    def is_not_ready_for(self, lock: str, run_id: int) -> bool:
        """Whether the run is in memory and waits for something else first, such as its key."""
        return run_id in self.runs and self.runs[run_id] not in self._lock_waiters.get(lock, ())

    def take_unsettled_locks(self, most: int) -> list[str]:
        locks = list(islice(self._unsettled_locks, most))
        for lock in locks:
            del self._unsettled_locks[lock]
        return locks

    def settle_lock(self, lock: str, now: datetime) -> list[RunRow]:
        """If it is free, give it to the oldest run that waits. Returns those that go on waiting."""
        waiters = sorted(self._lock_waiters.get(lock, ()), key=_age)
        if waiters and not self.holder_of(lock):
            self._stop_waiting(first := waiters.pop(0))
            self._lock_holders[lock] = first
            self._wait_for_worker(first, now)
        return waiters

    # Runs coming and going.

    def add(self, run: RunRow, now: datetime) -> None:
        task = run.task
        own = self._tasks.get(task.id) or self._tasks.setdefault(task.id, TaskRuns(task))
        self.runs[run.id] = own.runs[run.id] = run
        if run.sent or run.state == State.RUNNING:
            run.phase = Phase.STARTED
            if not run.key:
                own.active[run.id] = run
            elif run.has_own_key:
                self._key_holders[task.id, run.key] = run
            if run.key and run.state == State.PENDING:
                self._enter_lane(run)
            self.places.enter(run, now)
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
            self._unrunnable.pop(run, None)
        else:
            self._stop_waiting(run)
        if run.key:
            self._leave_lane(run)
            self._free_key(run)
        if run.lock and self._lock_holders.get(run.lock) is run:
            del self._lock_holders[run.lock]
            self.check_lock(run.lock)
        if not own.runs:
            del self._tasks[run.task.id]
        elif own.line:
            self._advancing.add(run.task.id)

    def let_go(self, run_id: int, now: datetime) -> None:
        """Forget a pending run that is only a row from now on. Those that wait for it may follow it."""
        if run := self.runs.get(run_id):
            self.remove(run)
            self.invalidate(map(self.runs.__getitem__, self._watchers.of(("run", run_id))))
        self.check_lock(self.places.leave(run_id, now))

    def end(self, run_id: int, now: datetime, *, completed: bool = False) -> None:
        """Forget a run that has ended, and tell the runs that wait for it."""
        if run := self.runs.get(run_id):
            self.remove(run)
            if run.part is not None:
                self._close_part(run)
        if lock := self.places.leave(run_id, now):
            self.check_lock(lock)
        for watcher in [self.runs[pk] for pk in self._watchers.of(("run", run_id))]:
            inputs, until = self._waiting[watcher.id]
            is_handler = any(each.edge.on_failure == OnFailure.ONLY for each in inputs)
            if completed and not (is_handler or watcher.id in self._unjudged):  # this needs no second look
                inputs = [each for each in inputs if not (each.run and each.run.id == run_id)]
                if inputs:
                    self._waiting[watcher.id], self._unshown[watcher.id] = Waiting(inputs, until), watcher
                elif watcher.lane and self.waiting_in(watcher.lane) >= MOST_IN_LANE:
                    self.let_go(watcher.id, now)
                    self._surplus.append(watcher)
                else:
                    self.wait(watcher, Waiting([], None), now)
            else:
                self._unjudged[watcher.id] = watcher

    def update(self, task: TaskRow, now: datetime) -> None:
        """Put a task's runs through its policies again, if those have changed."""
        if not (own := self._tasks.get(task.id)) or own.task.at(task.position) == task:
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
        self.places.rates.expire(now)
        while (at := self._timers.first_key()) and at <= now:
            run = self.runs[self._timers.pop()]
            if run.phase is Phase.WAITING:
                self._unjudged[run.id] = run
            elif self._has_turn(run):
                self._watchers.forget(run.id)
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

    def take(self, free: FreeWorkers, now: datetime) -> list[RunRow]:
        """The runs to start, best first. Those for remote executors are marked as sent."""
        runs = self._ready.take(free, now)
        for run in runs:
            run.phase = Phase.STARTED
            self._unshown.pop(run.id, None)
            if (run.executor or run.task.executor) in free.total:
                self._run(run, now)
            else:
                run.sent, run.lane = True, ""
        return runs

    def take_steps(self, most: int) -> list[RunRow]:
        """Steps of fan-outs that have to be looked at."""
        return [self._steps.pop(run_id) for run_id in list(islice(self._steps, most))]

    def mark_running(self, run_ids: Iterable[int], now: datetime) -> None:
        """Remote workers have claimed these runs. Some may have left the queue since that was read."""
        for run in map(self.runs.__getitem__, self.runs.keys() & run_ids):
            if run.state == State.PENDING:
                self._run(run, now)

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
        if run.phase is Phase.BLOCKED:
            if (other := self._key_holders.get((run.task.id, run.key), run)) is not run:
                return WaitReason(WaitingFor.TURN.value, None, run.task.id, other.id)
            return WaitReason(WaitingFor.LOCK.value)
        if waiting := self._waiting.get(run.id):
            first = waiting.inputs[0]
            cause = first.edge.prerequisite_id, first.run.id if first.run else None
            return WaitReason(WaitingFor.PREREQUISITE.value, waiting.until, *cause)
        return WaitReason(why) if (why := self.places.why_full(run.task.group)) else NO_WAIT_REASON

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
        for step in map(self.runs.__getitem__, self._watchers.of(part.step)):
            step.open_parts -= 1
            if step.open_parts <= 0:
                self._steps[step.id] = step

    def _enter_lane(self, run: RunRow) -> None:
        if run not in self._lane_of:
            lane = self._lane_of[run] = run.own_lane
            self._lane_sizes[lane] += 1

    def _leave_lane(self, run: RunRow) -> None:
        if lane := self._lane_of.pop(run, None):
            self._shortened_lanes.add(lane)
            self._lane_sizes[lane] -= 1
            if not self._lane_sizes[lane]:
                del self._lane_sizes[lane]

    def _free_key(self, run: RunRow) -> None:
        if self._key_holders.get(key := (run.task.id, run.key)) is run:
            del self._key_holders[key]
            for waiter in map(self.runs.__getitem__, self._watchers.of(key)):
                self._timers.put(waiter.id, waiter.scheduled_for)  # they try again, the oldest first

    def _run(self, run: RunRow, now: datetime) -> None:
        run.state = RUNNING
        self.places.started(run.id, now)
        self._leave_lane(run)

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
        """Its time has come, and its prerequisites allow it."""
        task = run.task
        if run.has_own_key and self._key_holders.setdefault((task.id, run.key), run) is not run:
            run.phase, self._unshown[run.id] = Phase.BLOCKED, run
            self._watchers.watch(run.id, [(task.id, run.key)])
        elif run.parts is not None or (task.source and run.part is None):
            run.phase, self._steps[run.id], self._unshown[run.id] = Phase.FANNED_OUT, run, run
            self._watchers.watch(run.id, [run.step])
        elif (executor := run.executor or task.executor) not in self._executors:
            self._refuse(run, _('SCHED["EXECUTORS"] has no entry %r.') % executor)
        else:
            if run.key:
                self._enter_lane(run)
            if run.lock or task.lock:
                self._wait_for_lock(run)
            else:
                self._wait_for_worker(run, now)

    def _wait_for_lock(self, run: RunRow) -> None:
        try:
            run.lock = run.lock or run.filled_lock()
        except (ValidationError, ValueError, AttributeError) as error:  # its arguments may be anything
            self._refuse(run, " ".join(getattr(error, "messages", [str(error)])))
            return
        run.phase, self._unshown[run.id] = Phase.BLOCKED, run
        self._lock_waiters.setdefault(run.lock, set()).add(run)
        self._unsettled_locks[run.lock] = None

    def _wait_for_worker(self, run: RunRow, now: datetime) -> None:
        is_limited = run.task.group in self.places.limited
        has_only_lacked_a_worker = run.lane and not (is_limited or run.lock or run.task.has_prerequisites)
        run.phase, run.waiting_since = Phase.READY, run.ready_at if has_only_lacked_a_worker else now
        self._ready.add(run)
        if is_limited or run.wait_reason is not NO_WAIT_REASON:
            self._unshown[run.id] = run

    def _refuse(self, run: RunRow, error: str) -> None:
        run.phase, self._unrunnable[run] = Phase.READY, error

    def _stop_waiting(self, run: RunRow) -> None:
        self._unjudged.pop(run.id, None)
        self._steps.pop(run.id, None)
        self._waiting.pop(run.id, None)
        self._timers.discard(run.id)
        self._watchers.forget(run.id)
        if waiters := self._lock_waiters.get(run.lock):
            waiters.discard(run)
            if not waiters:
                del self._lock_waiters[run.lock]


def _age(run: RunRow) -> tuple[datetime, int]:
    """The order of `WaitingRows.first_for_locks`."""
    return run.ready_at or run.due_at or run.scheduled_for, run.id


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
