"""Runs jobs in worker processes: one job at a time in each, and one action to a process."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from django_sched.executors.handles import JobHandle, LauncherHandle, WorkerHandle
from django_sched.executors.messages import AfterJob
from django_sched.executors.pool import BasePool
from django_sched.rules.states import Reason

IDLE_WORKERS = 64  # kept beyond the pool's size, because each action needs workers of its own
_BATCH_SECONDS = 0.002


class ProcessPool(BasePool[WorkerHandle]):
    def __init__(self, size: int, notify: Callable[[], object], *, on_demand: bool = False) -> None:
        super().__init__(size, notify, on_demand=on_demand)
        # Both are ordered sets, with the oldest first.
        self._idle: dict[WorkerHandle, None] = {}
        self._holding: dict[WorkerHandle, None] = {}
        """The idle workers that hold a database connection or much memory."""

    def slots(self, action: str) -> tuple[str, int]:
        return "", self.capacity

    def warm(self, actions: Mapping[str, int]) -> None:
        with self._lock:
            lacking = {action: min(count, self._size) for action, count in actions.items()}
            for worker in reversed(self._idle):
                if lacking.get(worker.action):
                    lacking[worker.action] -= 1
                    self._supervisor.keep_idle(worker)
            self._supervisor.want_spares(min(sum(lacking.values()), self._size))
            self._wake_if_needed()

    def new_worker(self, launcher: LauncherHandle, *, is_first: bool) -> WorkerHandle:
        return WorkerHandle(launcher, is_first=is_first)

    def on_message(self, worker: WorkerHandle, message: Any) -> None:
        [given] = worker.jobs.values()
        fields, after, has_output = message
        if given.stop_reason:  # its outcome waits until its children have stopped too
            given.where = given.outcome(fields).error
            self._supervisor.kill(worker)
            return
        if has_output:
            worker.read_output()
        self._outcomes.append(given.outcome(fields))
        worker.jobs.clear()
        self._supervisor.busy.remove(worker)
        if worker.leaving or after == AfterJob.EXITING:
            self._supervisor.dismiss(worker)
            return
        self._idle[worker] = None
        if after == AfterJob.HOLDING:
            self._holding[worker] = None
        self._supervisor.keep_idle(worker)
        if len(self._idle) + len(self._supervisor.busy) > self._size + IDLE_WORKERS:
            self._supervisor.dismiss(next(iter(self._idle)))

    def on_deadline(self, worker: WorkerHandle, now: float) -> None:
        [given] = worker.jobs.values()
        self._interrupt(worker, given, Reason.TIMEOUT.value)

    def on_leaving(self, worker: WorkerHandle) -> None:
        self._idle.pop(worker, None)
        self._holding.pop(worker, None)

    def _dispatch(self) -> None:
        for job in list(self._waiting):
            if len(self._supervisor.busy) >= self._size:
                break
            if worker := self._take_worker(job.path):
                self._waiting.remove(job)
                self._supervisor.busy.add(worker)
                given = worker.give(job, slot=0)
                worker.send(job.pack())
                self._supervisor.set_deadline(worker, given.deadline)
        while self._holding and len(self._holding) + len(self._supervisor.busy) > self._size:
            del self._holding[worker := next(iter(self._holding))]
            worker.send(None)  # it closes its connections, or exits if it holds much memory

    def _take_worker(self, action: str) -> WorkerHandle | None:
        """The last worker that ran this action, or else a spare."""
        for worker in reversed(self._idle):
            if worker.action == action:
                del self._idle[worker]
                self._holding.pop(worker, None)
                return worker
        return self._supervisor.take_spare(action)

    def _interrupt(self, worker: WorkerHandle, given: JobHandle, reason: str) -> None:
        self._supervisor.read_messages(worker)  # the job may have ended, above all if this process was frozen
        if worker.jobs and not worker.leaving:
            given.stop_reason = reason
            worker.interrupt()
            self._supervisor.leave(worker, self._supervisor.grace)

    def _workers_needed(self) -> int:
        return min(len(self._waiting), self._size - len(self._supervisor.busy))

    def _capacity_with(self, workers: int) -> int:
        return min(workers, self._size)

    def _idle_workers(self) -> list[WorkerHandle]:
        return list(self._idle)

    def _report_at(self) -> float:
        """Quick jobs that began together are reported together, and so share one transaction."""
        return max([worker.given_at for worker in self._supervisor.busy], default=-math.inf) + _BATCH_SECONDS
