"""Takes the real loop's ticks in the test's own thread, and jumps to the next time with something to do."""

import math
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Self

from django.db.models import Min

from django_sched import conf
from django_sched.db import Stale, Store, WriteBatch
from django_sched.db.lease import LeaseStore
from django_sched.db.tasks import TaskStore
from django_sched.engine.loop import Loop
from django_sched.engine.owner import Control
from django_sched.engine.tick import Agenda, Event
from django_sched.executors.messages import Job, Outcome, Snapshot
from django_sched.models import Cursor, Run
from django_sched.models.database import simulated_clocks, utcnow
from django_sched.rules.graph import Edge
from django_sched.rules.states import UNFINISHED, Needs
from django_sched.rules.timing import INSTANT
from django_sched.services import reporting
from django_sched.services.deadlines import Late, Watch
from django_sched.testing.calling import call

NEVER = datetime.max.replace(tzinfo=UTC)


def unused_instant() -> datetime:
    """Now, or just after if the clock stands still, so that the runs made at it are a new occurrence."""
    at = utcnow()
    while Run.objects.filter(scheduled_for=at).exists():
        at += INSTANT
    return at


def next_event(loop: Loop, now: datetime, *, by_clock: bool = True) -> datetime:
    """When the loop next has more to do than to look ahead."""
    if not loop.planner:  # scheduling is on hold
        return NEVER
    if loop.planner.has_work(now):
        return now
    times = [loop.planner.next_time(now), loop.planner.next_look(now), NEVER]
    if by_clock:
        cursors = Cursor.objects.filter(enabled=True, done=False, next_at__gt=now)
        times.append(cursors.aggregate(at=Min("next_at"))["at"])
    return min(filter(None, times))


class InlinePool:
    """A `Pool` that holds each job until it is asked to call it."""

    capacity, problem = 1, ""

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self.stopped: dict[int, str] = {}
        self._outcomes: list[Outcome] = []

    def finish(self, run_id: int, outcome_of: Callable[[Job], Outcome]) -> None:
        self._outcomes.append(outcome_of(self.jobs.pop(run_id)))

    def slots(self, action: str) -> tuple[str, int]:
        return "", self.capacity

    def submit_many(self, jobs: Iterable[Job]) -> None:
        self.jobs |= {job.run_id: job for job in jobs}

    def collect(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def stop(self, run_id: int, reason: str) -> None:
        self.stopped.setdefault(run_id, reason)

    def withdraw(self) -> list[Job]:
        return []

    def seconds_running(self, run_id: int) -> float:
        return math.inf  # its jobs begin as they are claimed

    def snapshots(self) -> list[Snapshot]:
        return []

    def start(self) -> None: ...
    def close(self) -> None: ...
    def warm(self, actions: Mapping[str, int]) -> None: ...


class _OwnLease(LeaseStore):
    """A test needs no lease, and must not take one from a scheduler that uses the same database."""

    def acquire(self) -> bool:
        return True

    keep = acquire

    def renew(self, batch: WriteBatch) -> None: ...
    def beat(self, **status: object) -> None: ...


class WithoutFollowers(TaskStore):
    def dependents(self, task_ids: Iterable[int], kind: str) -> list[tuple[int, int]]:
        return []


class WithLatestOnly(TaskStore):
    """For a single occurrence, in which `needs="all"` can have only one run."""

    def edges_into(self, task_ids: Iterable[int]) -> list[Edge]:
        return [edge._replace(needs=Needs.LATEST.value) for edge in super().edges_into(task_ids)]


class Driver:
    """Inside `with`, `now` is the time for all of django_sched. Jobs run one by one, and take none of it."""

    def __init__(
        self,
        now: datetime,
        *,
        schedules: bool = True,
        tasks: type[TaskStore] = TaskStore,
        pretend: bool = False,
    ) -> None:
        self.now, self._schedules, self._pretend = now, schedules, pretend
        store, self._pool = Store("test"), InlinePool()
        store.lease = _OwnLease(store.sql, "test")
        store.tasks = tasks(store.sql)
        pools = dict.fromkeys(conf.get().executor_names, self._pool)
        self._control = Control()
        self._loop = Loop(store, pools, self._control, by_clock=schedules)
        self._ended: list[int] = []
        self.late: list[Late] = []

    def __enter__(self) -> Self:
        simulated_clocks.append(lambda: self.now)
        return self

    def __exit__(self, *exc_info: object) -> None:
        simulated_clocks.pop()
        self._control.waker.close()

    def run_until(self, end: datetime) -> None:
        self.settle(end)
        self.now = end

    def settle(self, end: datetime = NEVER) -> None:
        """Go on until nothing more is to happen by `end`."""
        if self._loop.planner:
            self._loop.planner.restart(self.now)  # the test may have changed any row
        self._ended, watch, beat = [], Watch(), False
        if self._schedules and not self._pretend:
            watch.look_for_deadlines()
        while True:
            try:
                self._loop.look(survey=True)
                self._report(self._loop.tick(Agenda(beat=beat)).events)
            except Stale:
                continue
            planner = self._loop.planner
            # Once no job is left to call, a beat stores what the other runs wait for.
            beat = bool(planner and planner.queue.has_unshown_waits and not self._pool.jobs)
            if self._pool.jobs or beat:
                for run_id in list(self._pool.jobs):
                    self._pool.finish(run_id, self._call)
                continue
            at = next_event(self._loop, self.now, by_clock=self._schedules)
            while at > self.now and watch.has_due():
                self.late += watch.check_some()
            if (at := min(at, watch.next_times.first_key() or NEVER)) == NEVER or at > end:
                return
            self.now = max(self.now, at)

    def ended_runs(self) -> list[Run]:
        runs = Run.objects.select_related("task").in_bulk(self._ended)
        return [runs[pk] for pk in self._ended if pk in runs]

    def _call(self, job: Job) -> Outcome:
        if self._pretend:
            return Outcome(job, "", self.now, timedelta())
        return call(job)._replace(started_at=self.now, duration=timedelta())

    def _report(self, events: list[Event]) -> None:
        self._ended += [event.run_id for event in events if event.state not in UNFINISHED]
        if events and not self._pretend:
            reporting.report(events)
