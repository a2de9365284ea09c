"""Runs many jobs at once, in one process for each action."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.executors import wire
from django_sched.executors.handles import JobHandle, LauncherHandle, WorkerHandle
from django_sched.executors.messages import Job, News, Order, SharedLimits
from django_sched.executors.pool import BasePool
from django_sched.executors.supervisor import IDLE_WORKERS
from django_sched.rules.states import Reason

_START_SECONDS = 1.0  # in which a worker that is not stuck begins a job
_CHECK_SECONDS = 0.1


class SharedHandle(WorkerHandle):
    """A worker that runs many jobs at once."""

    def __init__(self, launcher: LauncherHandle, shared: SharedLimits, *, is_first: bool) -> None:
        super().__init__(launcher, is_first=is_first, shared=shared)
        self.free_slots = list(range(shared.slots))[::-1]
        self.jobs_given = self.connections = self.connection_limit = 0
        self.reserved = 0
        """The connections that it has, or may open. A lower limit counts only once it has answered."""
        self.heard_at = 0.0
        self.is_async = self.stack_requested = False

    def add_output(self, data: bytes) -> None:
        for run_id, text in wire.read_tagged(data):
            (self if run_id is None else self.jobs.get(run_id, self)).output.add(text)


class SharedPool(BasePool[SharedHandle]):
    """A worker that must be replaced is retired: it gets no new job, and ends when its others have.

    A management command needs a process to itself, so it must go to a `ProcessPool`.
    """

    def __init__(self, shared: SharedLimits, notify: Callable[[], object]) -> None:
        super().__init__(shared.concurrency + shared.threads, notify, on_demand=True)
        self._limits = shared
        self._async_actions: set[str] = set()

    def slots(self, action: str) -> tuple[str, int]:
        if action in self._async_actions:
            return "async", self.capacity and self._limits.concurrency
        return "threads", self.capacity and self._limits.threads

    def warm(self, actions: Mapping[str, int]) -> None:
        with self._lock:
            self._supervisor.warm(dict.fromkeys(actions.keys() - self._serving().keys(), 1), IDLE_WORKERS)
            self._wake_if_needed()

    def new_worker(self, launcher: LauncherHandle, *, is_first: bool) -> SharedHandle:
        return SharedHandle(launcher, self._limits, is_first=is_first)

    def _workers_needed(self) -> int:
        return len({job.path for job in self._waiting} - self._serving().keys())

    def _capacity_with(self, workers: int) -> int:
        return self._size if workers else 0

    def _serving(self) -> dict[str, SharedHandle]:
        """The busy workers that take further jobs, by action."""
        return {worker.action: worker for worker in self._supervisor.busy if not worker.retired}

    # Handing out jobs.

    def _dispatch(self) -> None:
        batches = defaultdict[str, list[Job]](list)
        for job in self._waiting:
            batches[job.path].append(job)
        self._waiting, serving = [], self._serving()
        for action, jobs in batches.items():
            worker = serving.get(action) or self._supervisor.take(action)
            room = len(worker.free_slots) if worker else 0
            if worker and room:
                self._give(worker, jobs[:room])
            self._waiting += jobs[room:]

    def _give(self, worker: SharedHandle, jobs: list[Job]) -> None:
        if not worker.jobs_given:
            self._supervisor.want_one_spare_less()
        if not worker.jobs:
            self._share_connections()
        given = [worker.give(job, worker.free_slots.pop()) for job in jobs]
        worker.send((Order.RUN, [(each.slot, each.job.pack()) for each in given]))
        self._supervisor.set_deadline(worker, min(worker.deadline, *[each.deadline for each in given]))
        worker.jobs_given += len(jobs)
        worker.retired |= worker.jobs_given >= limits.WORKER_JOBS

    def _order(self, worker: SharedHandle, order: int, value: object = None) -> None:
        worker.send((order, value))
        self._supervisor.set_deadline(worker, worker.deadline)  # which sees to what is left unsent

    def _share_connections(self) -> None:
        """Divide `THREADS` connections among the event loops. One gets more only as others give them up."""
        busy = self._supervisor.busy
        if not any(worker.is_async for worker in busy):
            return
        loops = [worker for worker in self._supervisor.workers if worker.is_async]
        active = [worker for worker in loops if worker in busy or worker.connections]
        free = max(self._limits.threads - sum(worker.reserved for worker in loops), 0)
        for worker in loops:
            share = self._limits.threads // len(active) if worker in active else 0
            limit = min(share, worker.reserved + free)
            if limit > worker.reserved:
                free -= limit - worker.reserved
                worker.reserved = limit
            if limit != worker.connection_limit:
                worker.connection_limit = limit
                self._order(worker, Order.LIMIT_CONNECTIONS, limit)

    # Hearing from workers.

    def on_message(self, worker: SharedHandle, message: Any) -> None:
        worker.heard_at = time.monotonic()
        worker.read_output()
        for kind, run_id, value in message:
            if kind == News.ENDED:
                ended = worker.jobs.pop(run_id)
                worker.free_slots.append(ended.slot)
                self._outcomes.append(ended.outcome(value) if value else ended.failure())
            elif kind == News.STOPPING:
                worker.jobs[run_id].where = value
            elif kind == News.IS_ASYNC:
                worker.is_async = value
                (self._async_actions.add if value else self._async_actions.discard)(worker.action)
                self._has_news |= value  # the action has more slots now
            elif kind == News.RETIRING:
                worker.retired = True
                self._order(worker, Order.RETIRED)
            elif kind == News.CONNECTIONS:
                limit, worker.connections = value
                if limit == worker.connection_limit:
                    worker.reserved = max(limit, worker.connections)
            elif kind == News.BLOCKED:
                worker.blocked_at = value
                self._kill(worker, _("The worker process was killed, because a job blocked its event loop."))
        if not worker.jobs:
            self._supervisor.put_back(worker, size=0)
        self._share_connections()

    # Stopping jobs.

    def _interrupt(self, worker: SharedHandle, given: JobHandle, reason: str) -> None:
        if not given.stop_reason:
            given.stop_reason, given.deadline = reason, time.monotonic() + self._supervisor.grace
            worker.deadline = min(worker.deadline, given.deadline)
            self._order(worker, Order.STOP, given.job.run_id)

    def on_deadline(self, worker: SharedHandle, now: float) -> None:
        self._supervisor.read_messages(worker)  # jobs may have ended, above all if this process was frozen
        if worker.leaving or not worker.jobs:
            return
        for given in worker.jobs.values():
            if given.deadline <= now and not given.stop_reason:
                begun_at = given.begun_at() or now  # it may have begun late
                given.deadline = begun_at + given.job.seconds_allowed
                if given.deadline <= now:
                    self._interrupt(worker, given, Reason.TIMEOUT.value)
        worker.deadline = min(given.deadline for given in worker.jobs.values())
        if worker.deadline <= now:  # a job has not stopped
            worker.retired = True
            worker.deadline = now + _CHECK_SECONDS
            self._kill_unless_needed(worker, now)

    def _kill_unless_needed(self, worker: SharedHandle, now: float) -> None:
        """Kill a worker with a job that will not stop, unless its other jobs can still finish."""
        stopped = [given for given in worker.jobs.values() if given.stop_reason]
        others = [given for given in worker.jobs.values() if given.deadline > now]
        if now > worker.given_at + _START_SECONDS:
            others = [given for given in others if given.begun_at()]
        silence = now - max(worker.heard_at, min(given.deadline for given in stopped))
        if others and silence < limits.BLOCKED_LOOP.total_seconds():
            return
        if not worker.stack_requested and not all(given.where for given in stopped):
            worker.stack_requested = True  # code in C holds the GIL, so only `faulthandler` can answer
            worker.interrupt()
        else:
            self._kill(worker, _("The worker process was killed, because another job in it did not stop."))

    def _kill(self, worker: SharedHandle, because: str) -> None:
        worker.killed_because = because
        self._supervisor.kill(worker)
